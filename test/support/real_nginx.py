"""Real nginx with TLS in front of a box, from the site file that keystonectl itself renders."""

import subprocess
from contextlib import contextmanager

import trustme

from support.daemons import daemon, listens
from support.waiting import free_port
from tools import testbed

RENDER = """
import sys
from keystonectl.public import render_vhost, vhost_substitutions

domain, port, pem = sys.argv[1:]
manifest = {"name": "box", "public_paths": ["/creds/"]}
values = vhost_substitutions(manifest, domain=domain, host_port=int(port), cert_path=pem, key_path=pem)
print(render_vhost("https", values))
"""


@contextmanager
def real_nginx(home, domain, port, box_port):
    """Yields the site file. It differs from keystonectl's only in where it listens."""
    python = testbed.pip_env("keystonectl", "keystonectl==0.1.1") / "bin/python"
    trustme.CA().issue_cert(domain).private_key_and_cert_chain_pem.write_to_path(pem := home / "site.pem")
    rendered = subprocess.check_output([python, "-c", RENDER, domain, str(box_port), pem], text=True)
    site = "\n".join(line for line in rendered.splitlines() if "listen [::]" not in line)
    site = site.replace("listen 80;", f"listen 127.0.0.1:{free_port()};")
    site = site.replace("listen 443 ", f"listen 127.0.0.1:{port} ")
    assert site.count("listen ") == site.count("listen 127.0.0.1:")
    with nginx_with(home, site, port):
        yield site


@contextmanager
def nginx_with(home, site, port):
    testbed.apt("nginx")
    scratch = "".join(
        f"{use}_temp_path {home}/{use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (home / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {home}/nginx.pid; error_log stderr; events {{}}\n"
        f"http {{ access_log {home}/access.log; {scratch}\n{site}\n}}"
    )
    argv = ["/usr/sbin/nginx", "-e", "stderr", "-c", home / "nginx.conf"]
    with daemon(argv, home / "nginx.log", lambda: listens(port)):
        yield
