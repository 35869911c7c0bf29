name: Tag release

on:
  push:
    branches: [main]
    paths: [IMAGE]
  # After a refusal has been mended, or for a package added between releases.
  workflow_dispatch:

permissions:
  contents: write
  packages: read

concurrency: tag

jobs:
  tag:
    if: github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install ruamel.yaml
      - name: Read IMAGE
        id: image
        run: echo "tagged=$(sed -n 's/^\([^#].*\)@sha256:.*/\1/p' IMAGE)" >> "$GITHUB_OUTPUT"
      - name: Compare with the registry, tag and publish
        if: steps.image.outputs.tagged != ''
        shell: bash
        env:
          TAGGED: ${{ steps.image.outputs.tagged }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER || github.actor }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || (startsWith(steps.image.outputs.tagged, 'ghcr.io/') && github.token) || '' }}
          GH_TOKEN: ${{ github.token }}
        run: |
          printenv REGISTRY_PASSWORD | docker login "${TAGGED%%/*}" --username "$REGISTRY_USER" --password-stdin
          digest=$(docker buildx imagetools inspect "$TAGGED" --format '{{json .Manifest}}' | jq -er .digest)
          python -m tools.tag_release "$digest" > "$RUNNER_TEMP/notes.md"
          git push --atomic origin --tags
          release="v${TAGGED##*:}"
          if gh release view "$release" > /dev/null 2>&1; then
            gh release edit "$release" --notes-file "$RUNNER_TEMP/notes.md"
          else
            gh release create "$release" --verify-tag --title "$release" --notes-file "$RUNNER_TEMP/notes.md"
          fi
