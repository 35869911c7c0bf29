name: Release image

on:
  workflow_dispatch:
    inputs:
      version:
        description: The version in pyproject.toml
        required: true
        type: string

permissions:
  contents: read

concurrency: release

env:
  VERSION: ${{ inputs.version }}
  IMAGE_NAME: ${{ vars.IMAGE_NAME }}

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0
      - name: Check the request
        run: |
          refuse() { echo "::error::$1"; exit 1; }
          declared=$(python3 -c 'import tomllib; print(tomllib.load(open("pyproject.toml", "rb"))["project"]["version"])')
          [ -n "$IMAGE_NAME" ] || refuse "Set the repository variable IMAGE_NAME to <registry>/<owner>/<name>."
          [ "$GITHUB_REF" = refs/heads/main ] || refuse "Run this workflow on main."
          [ "$VERSION" = "$declared" ] || refuse "pyproject.toml has version $declared."
          [ -z "$(git tag --list "v$VERSION")" ] || refuse "v$VERSION is released. Raise the version in pyproject.toml."

  test:
    needs: check
    uses: ./.github/workflows/test.yml

  image:
    needs: test
    runs-on: ubuntu-latest
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    outputs:
      digest: ${{ steps.push.outputs.digest }}
      base: ${{ steps.base.outputs.pinned }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Log in to the registry
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER || github.actor }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || (startsWith(vars.IMAGE_NAME, 'ghcr.io/') && github.token) || '' }}
        run: printenv REGISTRY_PASSWORD | docker login "${IMAGE_NAME%%/*}" --username "$REGISTRY_USER" --password-stdin
      - name: Pin the base image
        id: base
        shell: bash
        run: |
          base=$(sed -n 's/^ARG BASE_IMAGE=//p' Containerfile)
          digest=$(docker buildx imagetools inspect "$base" --format '{{json .Manifest}}' | jq -er .digest)
          echo "pinned=${base%@*}@$digest" >> "$GITHUB_OUTPUT"
      - name: Build and push
        id: push
        uses: docker/build-push-action@v6
        with:
          context: .
          file: Containerfile
          platforms: linux/amd64,linux/arm64
          build-args: BASE_IMAGE=${{ steps.base.outputs.pinned }}
          tags: ${{ env.IMAGE_NAME }}:${{ env.VERSION }}
          labels: |
            org.opencontainers.image.version=${{ env.VERSION }}
            org.opencontainers.image.revision=${{ github.sha }}
            org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
            org.opencontainers.image.base.name=${{ steps.base.outputs.pinned }}
          provenance: mode=max
          sbom: true
          push: true

  pin:
    needs: image
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install ruamel.yaml
      - name: Open the pull request that pins the image
        env:
          DIGEST: ${{ needs.image.outputs.digest }}
          BASE: ${{ needs.image.outputs.base }}
          GH_TOKEN: ${{ github.token }}
        run: |
          python -m tools.pin_digest "$IMAGE_NAME:$VERSION@$DIGEST" > "$RUNNER_TEMP/body.md"
          printf '\nBuilt on %s.\n' "$BASE" >> "$RUNNER_TEMP/body.md"
          branch="release/v$VERSION-$GITHUB_RUN_NUMBER.$GITHUB_RUN_ATTEMPT"
          git switch --create "$branch"
          git -c user.name="$GITHUB_ACTOR" -c user.email="$GITHUB_ACTOR@users.noreply.github.com" \
            commit --all --message "Pin the image of $VERSION"
          git push origin "$branch"
          gh pr create --base main --head "$branch" --title "Release $VERSION" --body-file "$RUNNER_TEMP/body.md"
