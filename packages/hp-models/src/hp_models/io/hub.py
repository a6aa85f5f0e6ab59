"""One commit of a model on the Hugging Face Hub, downloaded file by file into the Hub's cache.

`snapshot_download` needs the Hub's API, which a mirror may lack. transformers' `cached_file` takes a server
error for an absent file, and a run would then train without, say, its chat template.
"""

import contextlib
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from hp_base import first_line
from hp_models.errors import ModelError
from hp_models.io.file_names import ADAPTER_CONFIG

CONFIG = "config.json"


class HubCommit:
    """The files of the commit that `revision` points to when this object is made.

    If the Hub cannot be reached, that is the commit that the cache has for `revision`, and `outage` says why.
    `config` names the file that says what the repository is: a model's config, or an adapter's.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self.outage: str | None = None
        self._absent: set[str] = set()  # A mirror's 404 leaves no mark in the cache.
        self.config = CONFIG
        try:
            self.sha = self._resolve()
        except ModelError as error:
            self.sha = self._resolve_as_adapter(error)
        # A mirror may list none of its files or only some, so a file that is not listed is still asked for.
        self.listing = set() if self.outage else self._list()

    def fetch(self, file: str, *, weights: bool = False) -> Path | None:
        """Return a file's path in the cache, or None if the commit has no such file.

        In an outage only `weights` are requested, since a run cannot do without them. They also get a
        progress bar.
        """
        if cached := try_to_load_from_cache(self._name, file, revision=self.sha):
            return Path(cached) if isinstance(cached, str) else None
        if file in self._absent or (self.outage and not weights):
            return None
        try:
            bar = None if weights else _NoProgressBar
            return Path(hf_hub_download(self._name, file, revision=self.sha, tqdm_class=bar))
        except Exception as error:  # The Hub, the network and the disk each raise their own.
            if file not in self.listing and _means_absent(error):
                self._absent.add(file)
                return None
            raise _download_error(f"{file} of {self._name} cannot be downloaded", error) from error

    def fetch_all(self, files: Iterable[str], *, weights: bool = False) -> list[Path | None]:
        """Call `fetch` for several files at once."""
        with ThreadPoolExecutor(4 if weights else 8) as pool:
            return list(pool.map(partial(self.fetch, weights=weights), files))

    def fetch_config(self) -> Path:
        """Download config.json, and note in the cache that `revision` points to this commit.

        Call this after the other small files have arrived. In an outage, a cached config.json stands for
        the whole model.
        """
        if not self.outage:
            try:
                hf_hub_download(self._name, self.config, revision=self._revision, tqdm_class=_NoProgressBar)
            except Exception as error:
                raise _download_error(f"{self.config} of {self._name} cannot be downloaded", error) from error
        # The branch may have moved since it was resolved.
        if config := self.fetch(self.config):
            return config
        raise ModelError(f"{self._name} has no {self.config} at {self.sha}.\nCheck model.revision.")

    def is_back(self) -> bool:
        """Return whether the Hub answers now, and if so end the outage."""
        try:
            get_hf_file_metadata(hf_hub_url(self._name, self.config, revision=self.sha))
        except Exception:
            return False
        self.outage = None
        return True

    def _resolve(self) -> str:
        """Return the commit's hash, which the server sends with every file."""
        cached = None
        try:
            cached = try_to_load_from_cache(self._name, self.config, revision=self._revision)
            url = hf_hub_url(self._name, self.config, revision=self._revision)
            if sha := get_hf_file_metadata(url, retry_on_errors=not isinstance(cached, str)).commit_hash:
                return sha
            raise ConnectionError(f"the answer from {url} names no commit, so it is not from a Hub")
        except Exception as error:
            if not isinstance(cached, str) or isinstance(error, RevisionNotFoundError):
                at = f" at revision {self._revision}" if self._revision else ""
                failure = f"{self._name} is no folder, and its {CONFIG} cannot be had from the Hub{at}"
                raise _download_error(failure, error) from error
            self.outage = describe_failure(error)
            if not isinstance(error, OfflineModeIsEnabled):
                message = f"only the cached files of {self._name} are used, since {self.outage}"
                warnings.warn(message, stacklevel=1)
            return Path(cached).parent.name

    def _resolve_as_adapter(self, as_model: ModelError) -> str:
        """Return the commit of a repository that holds only an adapter, or raise the error about a model."""
        with contextlib.suppress(ModelError, ValueError):  # The second is for a name that no repository has.
            cached = try_to_load_from_cache(self._name, ADAPTER_CONFIG, revision=self._revision)
            if isinstance(cached, str) or _means_absent(as_model):
                self.config = ADAPTER_CONFIG
                return self._resolve()
        raise as_model

    def _list(self) -> set[str]:
        try:
            return set(HfApi().list_repo_files(self._name, revision=self.sha))
        except Exception as error:
            if not _means_absent(error):
                warnings.warn(
                    f"the files of {self._name} cannot be listed, since {describe_failure(error)}. "
                    "The export may lack those that transformers does not ask for by name.",
                    stacklevel=1,
                )
            return set()


class _NoProgressBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def root_cause(error: BaseException) -> BaseException:
    """Return the server's error, or else the first one, out of those that huggingface_hub wraps it in."""
    while not isinstance(error, HfHubHTTPError) and error.__cause__:
        error = error.__cause__
    return error


def _means_absent(error: BaseException) -> bool:
    """Return whether the server said that it has no such file. A mirror may say so with a bare 403 or 404."""
    cause = root_cause(error)
    if isinstance(cause, GatedRepoError | RepositoryNotFoundError | RevisionNotFoundError):
        return False
    return isinstance(cause, HfHubHTTPError) and cause.response.status_code in (403, 404)


def describe_failure(error: BaseException) -> str:
    """Return why a request failed, as a clause."""
    cause = root_cause(error)
    if isinstance(cause, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if not isinstance(cause, HfHubHTTPError):
        return f"the request failed with {type(cause).__name__}: {first_line(cause)}"
    response = cause.response
    message = f": {' '.join(cause.server_message.split())}" if cause.server_message else ""
    return f"{response.url.host} answered {response.status_code} {response.reason_phrase}{message}"


def _download_error(failure: str, error: BaseException) -> ModelError:
    cause = root_cause(error)
    if isinstance(cause, OfflineModeIsEnabled):
        fix = "The cache does not have it. Run once without HF_HUB_OFFLINE."
    elif isinstance(cause, RevisionNotFoundError):
        fix = "Check model.revision."
    elif not isinstance(cause, HfHubHTTPError):
        fix = "Check the name, the network and the disk."
    elif cause.response.status_code in (401, 403, 404):
        fix = "Check the name. A gated or private model needs `hf auth login`."
    else:
        fix = "Try again later, or set HF_HUB_OFFLINE=1 if the model is in the cache."
    return ModelError(f"{failure}: {describe_failure(error)}.\n{fix}")
