"""Makes the Debian package from the environment that runs this. scripts/package prepares that."""

import email.utils
import gzip
import hashlib
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterable
from importlib.metadata import Distribution
from pathlib import Path
from typing import Final

from argparse_manpage.manpage import Manpage
from libraries import Libraries

from ovs_stt import __version__
from ovs_stt.cli.main import COMMANDS, build_parser

HERE: Final = Path(__file__).parent
CHECKOUT: Final = HERE.parents[1]

# A virtual environment, so that `sys.executable` finds the same libraries as the command does.
ENVIRONMENT: Final = "usr/lib/ovs-stt"
# Debian's Python searches this folder whatever its version, so the package outlives a release upgrade.
LIBRARIES: Final = f"{ENVIRONMENT}/lib/python3/dist-packages"
DOCUMENTS: Final = "usr/share/doc/ovs-stt"
BUILT: Final = int(os.environ.get("SOURCE_DATE_EPOCH", time.time()))
MAINTAINER: Final = "{} <{}>".format(
    os.environ.get("DEBFULLNAME", "Local build"), os.environ.get("DEBEMAIL", "root@localhost")
)

_COMMAND: Final = f"""\
#!/{ENVIRONMENT}/bin/python -I
import sys

from ovs_stt.cli.main import main

sys.exit(main())
"""


def output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def write(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)


def link(path: Path, target: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def add_program(tree: Path, bundled: Iterable[Distribution]) -> None:
    for library in bundled:
        for name in library.files or ():
            # Left out: the libraries' own commands and tests, and records that hold paths of this build.
            # Their C extensions are optional, and would tie the package to one CPU and one Python.
            if {"..", "tests", "direct_url.json", "RECORD"}.isdisjoint(name.parts) and name.suffix != ".so":
                write(tree / LIBRARIES / name, name.read_binary())
    # Not include-system-site-packages, which would add whatever pip has put in /usr/local.
    write(tree / LIBRARIES / "debian.pth", "/usr/lib/python3/dist-packages\n")
    write(tree / ENVIRONMENT / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
    link(tree / ENVIRONMENT / "bin/python", "../../../bin/python3")
    write(tree / ENVIRONMENT / "bin/ovs-stt", _COMMAND, 0o755)
    link(tree / "usr/bin/ovs-stt", "../lib/ovs-stt/bin/ovs-stt")


def add_completions(tree: Path) -> None:
    places = {"bash": "bash-completion/completions/ovs-stt", "zsh": "zsh/vendor-completions/_ovs-stt"}
    for shell, place in places.items():
        write(tree / "usr/share" / place, output(sys.executable, "-m", "ovs_stt", "completion", shell) + "\n")


def add_manual(tree: Path) -> None:
    parser = build_parser(load=COMMANDS)
    parser.epilog = f"The full manual starts at /{DOCUMENTS}/README.md."
    page = Manpage(parser)
    page.section, page.manual, page.source = 8, "System Manager's Manual", f"ovs-stt {__version__}"
    page.description = "STT tunnels for Open vSwitch"
    write(tree / "usr/share/man/man8/ovs-stt.8.gz", gzip.compress(str(page).encode(), mtime=0))
    alerts = CHECKOUT / "packaging/prometheus/alerts.yml"
    daemon_set = CHECKOUT / "packaging/kubernetes/ovs-stt.yaml"
    for path in (*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.*"), alerts, daemon_set):
        write(tree / DOCUMENTS / path.relative_to(CHECKOUT), path.read_bytes())
    write(tree / "usr/share/ovs-stt/alerts.yml", alerts.read_bytes())


def add_copyright(tree: Path, bundled: Iterable[Distribution]) -> None:
    lines = [
        "ovs-stt's Python code is under the Apache License 2.0.",
        "Its eBPF sources are under GPL-2.0-only or BSD-2-Clause, at your choice.",
        f"The three texts are in /{DOCUMENTS}: LICENSE, and the folder LICENSES.",
        "",
        "The package holds these Python distributions. Each has its authors and its licence in",
        f"its .dist-info folder in /{LIBRARIES}.",
        "",
        *sorted(f"    {library.name} {library.version}" for library in bundled),
    ]
    write(tree / DOCUMENTS / "copyright", "\n".join(lines) + "\n")
    for path in (CHECKOUT / "LICENSE", *CHECKOUT.glob("LICENSES/*")):
        write(tree / DOCUMENTS / path.relative_to(CHECKOUT), path.read_bytes())


def add_news(tree: Path) -> None:
    """apt-listchanges shows these before an upgrade."""
    date = email.utils.formatdate(BUILT)
    news = (HERE / "NEWS.in").read_text().format(maintainer=MAINTAINER, date=date)
    changes = (
        f"ovs-stt ({package_version()}) unstable; urgency=medium\n\n"
        f"  * See /{DOCUMENTS}/CHANGELOG.md.\n\n -- {MAINTAINER}  {date}\n"
    )
    for name, text in (("NEWS.Debian.gz", news), ("changelog.Debian.gz", changes)):
        write(tree / DOCUMENTS / name, gzip.compress(text.encode(), mtime=0))


def package_version() -> str:
    """Rises with each build and with Debian's release, so that apt takes a later one as an upgrade."""
    system = platform.freedesktop_os_release()
    # Debian's testing suite has no number.
    release = f"{system['ID']}{system.get('VERSION_ID', 'testing')}"
    return f"{__version__}+{time.strftime('%Y%m%d.%H%M%S', time.gmtime(BUILT))}~{release}"


def add_control(tree: Path, libraries: Libraries) -> None:
    files = sorted(path for path in tree.rglob("*") if path.is_file() and not path.is_symlink())
    major, minor = sys.version_info[:2]
    control = (
        (HERE / "control.in")
        .read_text()
        .format(
            version=package_version(),
            maintainer=MAINTAINER,
            size=output("du", "--summarize", "--block-size=1K", tree).split()[0],
            depends=", ".join([f"python3 (>= {major}.{minor})", *sorted(libraries.from_debian)]),
        )
    )
    sums = [f"{hashlib.md5(path.read_bytes()).hexdigest()}  {path.relative_to(tree)}\n" for path in files]
    write(tree / "DEBIAN/control", control)
    write(tree / "DEBIAN/md5sums", "".join(sums))
    for script in ("postinst", "prerm", "postrm"):
        write(tree / "DEBIAN" / script, (HERE / script).read_text(), 0o755)


def main(tree: Path, folder: Path) -> None:
    libraries = Libraries()
    libraries.bundle("ovs-stt")
    add_program(tree, libraries.bundled.values())
    add_completions(tree)
    add_manual(tree)
    add_copyright(tree, libraries.bundled.values())
    add_news(tree)
    add_control(tree, libraries)

    folder.mkdir(parents=True, exist_ok=True)
    # So that dist/ovs-stt_*.deb names one file.
    for earlier in folder.glob("ovs-stt_*.deb"):
        earlier.unlink()
    output("dpkg-deb", "--root-owner-group", "-Zgzip", "--build", tree, folder)
    print(*folder.glob("ovs-stt_*.deb"))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
