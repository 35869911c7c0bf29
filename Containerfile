# Any Debian-based image with Node 24 whose python3 is 3.12 or 3.13. A release passes it with its digest.
ARG BASE_IMAGE=docker.io/library/node:24-trixie-slim

FROM ${BASE_IMAGE} AS runtime
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -c 'import sys; sys.exit(sys.version_info < (3, 12) and "BASE_IMAGE needs Python 3.12 or later")' \
    && node -e 'if (parseInt(process.versions.node) < 24) throw "BASE_IMAGE needs Node 24 or later"'

FROM runtime AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-pip-whl \
    && python3 -m venv --without-pip /opt/box/venv
WORKDIR /src
COPY tools/build_image_pip.sh /usr/local/bin/box-pip
COPY tools/build_image_requirements.py poetry.lock ./
# Behind a private CA, build with `--secret id=ca,src=BUNDLE`. It reaches no layer.
RUN --mount=type=secret,id=ca \
    python3 build_image_requirements.py poetry.lock > requirements.txt \
    && sh /usr/local/bin/box-pip --require-hashes --only-binary :all: -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY schema schema
COPY providers providers
COPY stdiobox stdiobox
# Only a provider's data goes in: its manifest pins the digest of this very image.
RUN --mount=type=secret,id=ca \
    find providers -mindepth 2 -type f ! -name provider.yaml ! -name box.yaml ! -name tools.snapshot.json \
        ! -name extras.snapshot.json ! -name requirements.txt ! -name package.json ! -name package-lock.json -delete \
    && sh /usr/local/bin/box-pip . \
    && mkdir /opt/box/packages \
    && for file in providers/*/provider.yaml; do cp -r "${file%/*}" /opt/box/packages/; done \
    && chmod -R u=rwX,go=rX /opt/box/packages

FROM runtime
# Some Node libraries crash under a uid that has no passwd entry. The second range of slots and its lock
# serve a command such as debug-spawn that runs beside the box.
# /data and /cache start out open so that `--user` can use them; as root, launch gives each its owner.
RUN account() { \
        echo "$1:x:$2:$2::$3:/usr/sbin/nologin" >> /etc/passwd; echo "$1:x:$2:" >> /etc/group; \
    } \
    && account box 10001 /data \
    && account box-install 10002 /cache \
    && for slot in $(seq 0 2047); do account "box-slot-$slot" $((20000 + slot)) "/tmp/box/slot-$slot"; done \
    && install -d -m 0700 /run/stdio-box \
    && touch /run/stdio-box/uids-20000.lock /run/stdio-box/uids-21024.lock \
    && install -d -m 1777 /data /cache
COPY --from=build /opt/box /opt/box
ENV PATH=/opt/box/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
VOLUME ["/data", "/cache"]
EXPOSE 8081
# The start period covers a first install (BOX_INSTALL_TIMEOUT_SECONDS).
HEALTHCHECK --interval=30s --timeout=5s --start-period=300s CMD ["python", "-I", "-m", "stdiobox.processes.healthcheck"]
ENTRYPOINT ["tini", "--"]
CMD ["stdio-box", "launch"]
