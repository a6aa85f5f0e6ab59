"""A model's repository on the Hugging Face Hub, as the place that an export is uploaded to."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from hp_base import TrainingError, without_secrets
from hp_models.errors import ModelError
from hp_models.io.file_names import CARD
from hp_models.io.hub import describe_failure, root_cause
from hp_models.io.model_card import unedited_card

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there."


class HubRepository:
    """Making it checks the name, the token and the visibility. Only `commit` changes anything on the Hub.

    Attributes:
        files: Those that it held at the last `refresh`, or None if it did not exist.
    """

    def __init__(self, name: str, *, public: bool) -> None:
        try:
            validate_repo_id(name)
        except HFValidationError as error:
            raise ModelError(f"{name!r} is no name on the Hub: {error}\nGive OWNER/NAME.") from None
        if "/" not in name:
            raise ModelError(f"{name!r} names no owner.\nGive OWNER/{name}, with your user or organization.")
        token = get_token()
        # An HTTP client's refusal of a header would quote it.
        if not (token and token.isascii() and token.isprintable()):
            raise ModelError(f"there is no usable token for the Hub.\n{_LOG_IN}")
        self.name, self.public, self._token, self._api = name, public, token, HfApi(token=token)
        self.url = without_secrets(f"{self._api.endpoint}/{name}")
        with self._explaining(ModelError, "the token cannot be checked"):
            account = self._api.whoami()
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise ModelError(f"the token for the Hub may only read.\n{_LOG_IN}")
        self.refresh()
        if self.files is None and "orgs" in account:
            owners = [account["name"], *(org["name"] for org in account["orgs"])]
            if name.partition("/")[0].lower() not in map(str.lower, owners):
                raise ModelError(
                    f"the token cannot create {name}.\nGive one of these owners: {', '.join(owners)}."
                )

    def refresh(self) -> None:
        """Read what the repository holds, and refuse one whose visibility is not the one asked for."""
        info: ModelInfo | None = None
        with self._explaining(ModelError, f"{self.url} cannot be read"), suppress(RepositoryNotFoundError):
            info = self._api.model_info(self.name)
        self._head = info.sha if info else None
        self.files = {file.rfilename for file in info.siblings or ()} if info else None
        if info and not info.private and not self.public:
            raise ModelError(f"{self.url} is public.\nAdd --public to publish there, or give another name.")
        if info and info.private and self.public:
            raise ModelError(
                f"{self.url} is private, and making it public would publish its history too.\n"
                "Leave --public out, or make it public in its settings first."
            )

    def has_own_card(self) -> bool:
        """Return whether it has a README.md that somebody wrote or edited."""
        if CARD not in (self.files or ()):
            return False
        with self._explaining(ModelError, f"{CARD} in {self.url} cannot be read"), TemporaryDirectory() as to:
            file = self._api.hf_hub_download(self.name, CARD, revision=self._head, cache_dir=to)
            return unedited_card(Path(file).parent) is None

    def commit(self, add: Mapping[str, Path | bytes], delete: Collection[str]) -> None:
        """Create it if need be, and change it in one commit, which fails if another came in between."""
        if self.files is None:
            with self._explaining(ModelError, f"{self.url} cannot be created"):
                self._api.create_repo(self.name, private=not self.public)
            self.refresh()  # A server may ignore the visibility that it was asked for.
        with self._explaining(TrainingError, f"the upload to {self.url} failed"):
            self._api.create_commit(
                self.name,
                [*map(CommitOperationDelete, delete), *map(CommitOperationAdd, add, add.values())],
                commit_message="Upload an export from hp",
                parent_commit=self._head,
            )

    @contextmanager
    def _explaining(self, kind: type[Exception], failure: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The Hub, the network and the disk each raise their own.
            cause = root_cause(error)
            if isinstance(cause, OfflineModeIsEnabled):
                fix = "Unset it."
            elif isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403):
                fix = _LOG_IN
            else:
                fix = "Push again once that is settled."
            # A server may quote what it was sent.
            said = describe_failure(error).replace(self._token, "***")
            raise kind(f"{failure}: {said}.\n{fix}") from None
