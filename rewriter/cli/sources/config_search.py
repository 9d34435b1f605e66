"""Finds the configs of a pipeline's denoisers, in a folder or on the Hub."""

from pathlib import Path

from rewriter.cli.sources.errors import SourceError
from rewriter.frontend.components import is_denoiser

CONFIG = "config.json"
_USUAL = ("transformer", "unet", "transformer_2")


def find_config(source: str, component: str | None) -> tuple[Path, str, list[str]]:
    """The config, its component's name (empty in a model's own folder), and the names of the other denoisers."""
    path = Path(source)
    if path.is_file() and not component:
        return path, "", []
    found = _in_folder(path) if path.exists() else _on_hub(source, component)
    usual = (name for name in (*_USUAL, "") if name in found)
    name = component or next(usual, None)
    if name is None or name not in found:
        choices = ", ".join(filter(None, found))
        raise SourceError(_lacks(component) + (f"; --module takes {choices}" if choices else ""))
    return found[name], name, [other for other in found if other not in (name, "") and is_denoiser(other)]


def _lacks(component: str | None) -> str:
    if component:
        return f"it has no {component}/{CONFIG}"
    return f"it has no {CONFIG}, either of its own or in {', '.join(f'{name}/' for name in _USUAL)}"


def _in_folder(folder: Path) -> dict[str, Path]:
    files = {file.parent.name: file for file in sorted(folder.glob(f"*/{CONFIG}"))} | {"": folder / CONFIG}
    return {name: file for name, file in files.items() if file.is_file()}


def _on_hub(repository: str, component: str | None) -> dict[str, Path]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    found: dict[str, Path] = {}
    cause = _lacks(component)
    for name in dict.fromkeys([component or _USUAL[0], *_USUAL, ""]):
        if not name and (found or component):
            break
        try:
            found[name] = Path(hf_hub_download(repository, f"{name}/{CONFIG}".lstrip("/")))
        except LocalEntryNotFoundError:
            cause = "the Hub cannot be reached"
        except EntryNotFoundError:
            continue
        except HfHubHTTPError as error:
            cause = f"the Hub answers {error.response.status_code} (a gated model needs `hf auth login`)"
            break
    if not found:
        raise SourceError(f"this folder does not exist, and as a Hub id, {cause}")
    return found
