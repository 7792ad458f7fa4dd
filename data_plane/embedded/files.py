"""Locates a model's files: in a local folder, in the Hugging Face cache, or by download."""

import contextlib
import logging
from pathlib import Path

import msgspec
from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

from data_plane.contract.failure import StartupError
from data_plane.embedded.config import read_config, read_json

log = logging.getLogger("tokenplane.embedded")

_HUB_TIMEOUT_SECONDS = 60
_INDEX = "model.safetensors.index.json"
_OPTIONAL = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja", _INDEX)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def fetch_model(source: str, refresh: bool = False) -> Path:
    """Return the folder of a supported model, downloading it if needed. Raises StartupError.

    A cached model needs no network access, unless `refresh` asks for the latest revision.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        return _checked(folder)
    if source.startswith(("/", ".", "~")):
        raise StartupError(f"{source} is not a folder; give a model's folder or its hub name")
    if not refresh:
        with contextlib.suppress(OSError, ValueError, StartupError):
            cached = hf_hub_download(source, "config.json", local_files_only=True)
            return _checked(Path(cached).parent)
    try:
        return _checked(_download(source))
    except StartupError:
        raise
    except Exception as problem:  # huggingface_hub also raises its HTTP library's errors.
        raise StartupError(f"cannot download {source}: {_advice(problem)}") from None


def weight_files(folder: Path) -> list[Path]:
    if not (folder / _INDEX).exists():
        return [folder / "model.safetensors"]
    names = set(read_json(folder / _INDEX, _Index).weight_map.values())
    return [folder / name for name in sorted(names)]


def _required(folder: Path) -> list[Path]:
    return [folder / "tokenizer.json", *weight_files(folder)]


def _checked(folder: Path) -> Path:
    read_config(folder)
    if missing := [path.name for path in _required(folder) if not path.is_file()]:
        raise StartupError(f"{folder} has no {missing[0]}; give a complete safetensors model")
    return folder


def _download(name: str) -> Path:
    """Download the files one by one in the calling thread, each with a progress bar."""
    # This call fails fast. A download would retry for 30 s, or fall back to stale cached files.
    get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=_HUB_TIMEOUT_SECONDS)
    folder = Path(hf_hub_download(name, "config.json")).parent
    read_config(folder)  # Reject an unsupported architecture before downloading the weights.
    log.info("downloading %s", name)
    # The folder's name is the commit hash. Pinning it keeps all files at the same revision.
    for optional in _OPTIONAL:
        with contextlib.suppress(errors.EntryNotFoundError):
            hf_hub_download(name, optional, revision=folder.name)
    for path in _required(folder):
        hf_hub_download(name, path.relative_to(folder).as_posix(), revision=folder.name)
    return folder


def _advice(problem: Exception) -> str:
    if isinstance(problem, errors.HFValidationError):
        return "it is neither a folder nor a hub name; check its spelling"
    if isinstance(problem, OSError) and problem.strerror:
        return f"{problem.strerror}; free up space in the hub's cache, or move it with HF_HOME"
    if isinstance(problem, errors.HfHubHTTPError) and problem.response.status_code in (
        401,
        403,
        404,
    ):
        return (
            "the hub has no such model with safetensors and a tokenizer.json, or it is private; "
            "check the name, or set HF_TOKEN"
        )
    cause = str(problem).partition("\n")[0] or type(problem).__name__
    return f"the hub cannot be reached ({cause}); check the network, or give a model's folder"
