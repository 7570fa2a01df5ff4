"""A folder of a repository on the Hugging Face hub. The light client may lack that library, so import this late."""

import posixpath
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_tree, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError

from omni.runtime import progress


class HubFolder:
    """Fetches single files, since one repository may hold terabytes. A cached file is used without asking the hub."""

    def __init__(self, repository: str, folder: str) -> None:
        self._repository, self._folder = repository, folder
        self._commit: str | None = None  # of the first file, so that a config and its weights belong together
        self.location = f"{repository}/{folder}".rstrip("/")

    def find(self, name: str) -> Path | None:
        file = posixpath.normpath(posixpath.join(self._folder, name))
        if file.startswith("../"):
            return None
        cached = try_to_load_from_cache(self._repository, file, revision=self._commit)
        # That a file is missing is true for good only of one commit.
        found = cached if isinstance(cached, str) or (cached and self._commit) else self._download(file)
        if not isinstance(found, str):
            return None
        self._commit = Path(found).parents[file.count("/")].name
        return Path(found)

    def which_of(self, names: Collection[str]) -> list[str]:
        files = {name: posixpath.join(self._folder, name) for name in names}
        cached = [name for name in names if isinstance(try_to_load_from_cache(self._repository, files[name]), str)]
        if not cached:
            progress.downloading(self.location)
        return next(([name] for name in cached or names if self.find(name)), [])

    def listing(self) -> list[str]:
        with suppress(Exception):  # it only adds a hint to another error
            return sorted(posixpath.basename(each.path) for each in list_repo_tree(self._repository, self._folder))
        return []

    def _download(self, file: str) -> str | None:
        try:
            return hf_hub_download(self._repository, file, revision=self._commit)
        except RemoteEntryNotFoundError:
            return None
        except GatedRepoError:
            raise ValueError(
                f"{self._repository} is gated: accept its terms on the hub, then set HF_TOKEN or run `hf auth login`"
            ) from None
        except RepositoryNotFoundError:
            raise ValueError(
                f"{self._repository} is neither a folder nor on the hub: check the name, or set HF_TOKEN if it is "
                "private"
            ) from None
        except Exception as error:  # the HTTP client's errors share no base class with the hub's or the disk's
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ValueError(f"it isn't on disk, and fetching {file} from the hub failed: {reason}") from error
