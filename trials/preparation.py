"""Fetches the runtimes, and makes the images from this machine's files. Nothing is installed outside target/env."""

import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RUNTIMES = ROOT / "target/env/runtimes"
PACKAGES = ["docker.io", "podman", "containerd", "runc", "systemd-coredump"]
PYTHON = Path("/usr/bin/python3").resolve()
UNNEEDED = ("/test/", "/config-", "/idlelib/", "/lib2to3/", "/ensurepip/", "/pydoc_data/")


def output(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def fetch_runtimes() -> None:
    """Debian's packages are only unpacked, since installing them would start their services here."""
    if not (RUNTIMES / "debian").exists():
        planned = output("apt-get", "install", "--simulate", "--reinstall", "--no-install-recommends", *PACKAGES)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            output("apt-get", "-qq", "download", *re.findall(r"^Inst (\S+)", planned, re.MULTILINE), cwd=folder)
            for package in folder.glob("*.deb"):
                output("dpkg", "-x", package, folder / "files")
            for old in filter(Path.exists, (folder / "files" / name for name in ("bin", "sbin", "lib"))):
                output("cp", "-a", old, folder / "files/usr")
            RUNTIMES.mkdir(parents=True, exist_ok=True)
            shutil.move(folder / "files", RUNTIMES / "debian")
    if not (RUNTIMES / "kubernetes").exists():
        where = ["--root-prefix", str(ROOT / "target/env/conda"), "--prefix", str(RUNTIMES / "kubernetes")]
        output(
            "micromamba", "create", "-qy", *where, "--override-channels", "-c", "conda-forge", "kubernetes-node=1.34"
        )


def files_of_image(programs: dict[str, Path], has_python: bool, *later: Path) -> bytes:
    """A tar file of these programs by their names in the image, with their libraries and those of `later` ones."""
    files = dict(programs)
    for program in [*programs.values(), *later]:
        needed = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
        files |= {path: Path(path) for path in re.findall(r"(/\S+) \(0x", needed)}
    if has_python:
        library = (path for path in Path("/usr/lib", PYTHON.name).rglob("*") if path.is_file())
        files |= {str(path): path for path in library if not any(part in str(path) for part in UNNEEDED)}
        files["/job.py"] = ROOT / "trials/job.py"
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", dereference=True) as archive:
        for name, path in files.items():
            archive.add(path, name.lstrip("/"))
    return content.getvalue()


def write_image(path: Path, name: str, layer: bytes, entry_point: list[str]) -> None:
    """In the format of `docker save`, for containerd."""
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Entrypoint": entry_point, "Env": ["PATH=/usr/local/bin:/usr/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [f"localhost/{name}:trial"], "Layers": ["layer.tar"]}]
    members = {"layer.tar": layer, "config.json": json.dumps(config).encode()}
    with tarfile.open(path, "w") as archive:
        for member, content in (members | {"manifest.json": json.dumps(manifest).encode()}).items():
            entry = tarfile.TarInfo(member)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def sidecar_manifest() -> str:
    """The one that ships, with the trial's images and job. The guest has no network to give a pod its own."""
    text = (ROOT / "deploy/sidecar.yaml").read_text()
    for old, new in {
        "YOUR_IMAGE": "localhost/job:trial\n      volumeMounts: [{name: work, mountPath: /work}]",
        "MEMATTACH_IMAGE": "localhost/memattach:trial",
        "/job.py]": "/job.py, exhaust]",
        "spec:\n": "spec:\n  hostNetwork: true\n",
        "  volumes:\n": "  volumes:\n    - {name: work, hostPath: {path: /var/tmp/work}}\n",
    }.items():
        assert old in text, old
        text = text.replace(old, new)
    return text


def furnish(folder: Path, memattach: Path) -> None:
    folder.mkdir(parents=True)
    output("strip", "-g", memattach, "-o", folder / "memattach")
    for name in ("trials/guest.sh", "trials/kubelet.yaml", "deploy/Dockerfile"):
        shutil.copy(ROOT / name, folder)
    (folder / "sidecar.yaml").write_text(sidecar_manifest())
    # memattach's libraries are there for the image that the Dockerfile makes of this one.
    job = files_of_image({"/usr/bin/python3": PYTHON}, True, folder / "memattach")
    (folder / "image.tar").write_bytes(job)
    write_image(folder / "job.image.tar", "job", job, [])
    own = files_of_image({"/usr/local/bin/memattach": folder / "memattach"}, False)
    write_image(folder / "memattach.image.tar", "memattach", own, ["memattach"])
    pause = files_of_image({"/usr/bin/sleep": Path("/usr/bin/sleep")}, False)
    write_image(folder / "pause.image.tar", "pause", pause, ["sleep", "infinity"])
