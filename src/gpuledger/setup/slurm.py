"""What a Slurm site sets up once: its inventory, and the hooks that label GPUs with their jobs and check nodes."""

import json
import os
import shlex
import shutil
import sys
from importlib.resources import files
from pathlib import Path

from gpuledger.core.errors import InputError, SourceError
from gpuledger.sources.slurm.sinfo import draft_inventory


def inventory_text(cluster: str | None) -> str:
    """Returns `[[inventory]]` entries, as TOML, for the nodes with GPUs that `sinfo` lists."""
    drafts = draft_inventory(cluster)
    if not drafts:
        raise SourceError("sinfo lists no node with GPUs. Check Gres= in slurm.conf, or write [[inventory]] by hand.")
    lines = [
        "# Drafted from sinfo. Add `from` or `until` where nodes have come or gone, and `rack` or `owner` if you like."
    ]
    for draft in drafts:
        lines += ["", *("# " + " ".join(remark.split()) for remark in draft.remarks), "[[inventory]]"]
        for key in ("cluster", "nodes", "gpu_model", "gpus_per_node", "shards_per_gpu", "mps_per_gpu"):
            if value := getattr(draft, key):
                lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")
            elif key == "gpu_model":
                lines.append('gpu_model = "unknown"  # Slurm gives no type here: name the model')
    return "\n".join(lines) + "\n"


def write_hooks(folder: Path, health: bool) -> list[Path]:
    """Writes Slurm's prolog and epilog into a folder, and returns their paths. It overwrites no other file."""
    scripts = {folder / name: _script(name) for name in ("prolog.sh", "epilog.sh")}
    if health:
        scripts[folder / "health.sh"] = _health_script()
    for path, content in scripts.items():
        if path.exists() and path.read_bytes() != content:
            raise InputError(f"{path} exists and differs. Move it away, or name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in scripts.items():
        path.write_bytes(content)
        path.chmod(0o755)
    return list(scripts)


def _script(name: str) -> bytes:
    return files("gpuledger.sources.slurm").joinpath("hooks", name).read_bytes()


def _health_script() -> bytes:
    """Returns the health hook, with the places in which gpuledger and scontrol are installed here."""
    folders = ["/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"]
    if (scontrol := shutil.which("scontrol")) and (own := str(Path(scontrol).absolute().parent)) not in folders:
        folders.insert(0, own)
    script = _script("health.sh").replace(b"@PATH@", os.fsencode(shlex.quote(":".join(folders))))
    return script.replace(b"@PYTHON@", os.fsencode(shlex.quote(sys.executable)))
