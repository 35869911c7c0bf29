"""The variables and the CA bundle that send a child's HTTP clients the right way."""

import ssl
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stdiobox.egress.outbound import certificates_in
from stdiobox.provider.descriptor import Egress, fill, references
from stdiobox.refusals import Refusal
from stdiobox.settings import Settings

# Where distributions keep their bundle, for a Python whose own default is missing.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)


def trust(bundle: Path) -> dict[str, str]:
    return dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"), str(bundle))


def shield_proxy(url: str) -> dict[str, str]:
    return _both_cases({"HTTPS_PROXY": url, "HTTP_PROXY": url}) | {"NODE_USE_ENV_PROXY": "1"}


def company_proxy(settings: Settings) -> dict[str, str]:
    if not settings.https_proxy:
        return {}
    names = {"HTTPS_PROXY": settings.https_proxy.reveal(), "NO_PROXY": ",".join(settings.no_proxy)}
    return _both_cases({name: value for name, value in names.items() if value}) | {"NODE_USE_ENV_PROXY": "1"}


def declared(egress: Egress, values: Mapping[str, str]) -> dict[str, str]:
    """`egress.env`. Of a comma-separated value, the items whose fields this variant lacks are left out."""
    found = {}
    for name, template in egress.env.items():
        items = [item for item in template.split(",") if values.keys() >= set(references(item))]
        if items:
            found[name] = fill(",".join(items), values)
    return found


@contextmanager
def bundle_file(run_dir: Path, certificates: bytes) -> Iterator[Path]:
    """A file that every child can read: these certificates and the system's."""
    system = (Path(each) for each in (ssl.get_default_verify_paths().cafile, *_SYSTEM_BUNDLES) if each)
    with ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="ca-", suffix=".pem", dir=run_dir))
            file.write(certificates + next((certificates_in(path) for path in system if path.is_file()), b""))
            file.flush()
            Path(file.name).chmod(0o644)
        except OSError as error:
            message = f"The children's CA bundle cannot be written in {run_dir}: {error.strerror}."
            raise Refusal("instance_unavailable", message, "Make room there, or set BOX_RUN_DIR.") from None
        yield Path(file.name)


def _both_cases(variables: dict[str, str]) -> dict[str, str]:
    return variables | {name.lower(): value for name, value in variables.items()}
