"""The files of a repository on the hub, at one commit, from the hub or from the client's cache."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from ...utils.commits import pinned
from ...utils.errors import UserError, first_sentence
from ...utils.libraries import library

log = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")


class Repository:
    """`name` is `NAME` or `NAME@REVISION`. Unless it is pinned, the first file settles the commit."""

    def __init__(self, name: str, commit: str | None = None) -> None:
        self.name, self._hub = name, library("huggingface_hub")
        self.id, _, self._given = name.partition("@")
        self.revision = commit or pinned().get(name) or self._given or "main"

    def fetch(self, file: str) -> Path | None:
        """None if it is not published. Where that cannot be told, the client's error is raised."""
        if self._is_known_absent(file) and (_COMMIT.fullmatch(self.revision) or not self.answers()):
            return None
        try:
            path = Path(self._hub.hf_hub_download(self.id, file, revision=self.revision))
        except Exception as error:  # the client's releases use different HTTP libraries
            if not _means_absent(error):
                raise
            self._note_absent(file)
            return None
        self.revision = path.parents[file.count("/")].name  # the cache has a folder for each commit
        pinned().setdefault(self.name, self.revision)
        return path

    def cached(self, file: str) -> Path | None:
        found = self._hub.try_to_load_from_cache(self.id, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def answers(self) -> bool:
        """Whether the hub serves it just now. This asks once, where a download would keep trying."""
        try:
            self._hub.get_hf_file_metadata(self._hub.hf_hub_url(self.id, "README.md", revision=self.revision))
        except Exception as error:  # as above
            return _means_absent(error)
        return True

    def _note_absent(self, file: str) -> None:
        """As the client does itself, unless the answer came from a mirror that leaves out the commit."""
        folder = Path(self._hub.constants.HF_HUB_CACHE, "--".join(["models", *self.id.split("/")]))
        if _COMMIT.fullmatch(self.revision) and folder.is_dir():
            note = folder / ".no_exist" / self.revision / file
            try:
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
            except OSError as error:
                log.warning("The hub's cache cannot note that %s lacks %s: %s", self.id, file, error.strerror)

    def _is_known_absent(self, file: str) -> bool:
        """The cache notes each file that the hub denied having, and newer clients list a whole download."""
        found = self._hub.try_to_load_from_cache(self.id, file, revision=self.revision)
        if found is not None or not hasattr(self._hub, "get_cached_repo_tree"):
            return found is self._hub._CACHED_NO_EXIST
        try:
            listed = self._hub.get_cached_repo_tree(self.id, revision=self.revision)
        except library("huggingface_hub.errors").CachedRepoTreeNotFoundError:
            return False
        return all(entry.path != file for entry in listed)

    def not_downloaded(self, key: str, error: BaseException) -> UserError:
        """What to tell the user of the client's error. `key` is the config path that has the name."""
        from huggingface_hub import constants, errors

        def is_due_to(kind: type[Exception]) -> bool:
            return any(isinstance(cause, kind) for cause in _causes(error))

        if is_due_to(errors.GatedRepoError):
            return UserError(
                f"{key}: '{self.id}' is gated. Accept its terms at {constants.ENDPOINT}/{self.id}, "
                "and log in with `hf auth login` or HF_TOKEN"
            )
        if is_due_to(errors.RevisionNotFoundError):
            was_pinned = ", at which the run started" * (self.revision not in (self._given, "main"))
            return UserError(
                f"{key}: '{self.id}' has no revision '{self.revision}'{was_pinned}. "
                f"Set {key}={self.id}@REVISION to a branch, a tag or a commit that it has"
            )
        private = " If it is private, log in with `hf auth login`." * is_due_to(
            errors.RepositoryNotFoundError
        )
        revision = f" --revision {self.revision}" * (self.revision != "main")
        return UserError(
            f"{key}: '{self.name}' is no folder here, and cannot be downloaded "
            f"({first_sentence(error.__cause__ or error)}).{private} "
            f"Fetch it elsewhere with `hf download {self.id}{revision} --local-dir FOLDER`, "
            f"and set {key}=FOLDER"
        )


def require_hub_name(key: str, name: str) -> None:
    """For a name that is no folder."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    if Path(name).exists():
        raise UserError(f"{key}: {name} is a file; give the model's folder, or its name on the hub")
    repository, at, revision = name.partition("@")
    try:
        validate_repo_id(repository)
    except HFValidationError:
        raise UserError(f"{key}: no such folder: {name}. If it has moved, set {key} to where it is") from None
    if at and not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision):
        raise UserError(f"{key}: {name} should have a branch, a tag or a commit after the @")


def _means_absent(error: BaseException) -> bool:
    """A 404 for the file, and not for its repository or revision. A mirror's does not say which."""
    from huggingface_hub import errors

    kinds = (errors.RemoteEntryNotFoundError, errors.HfHubHTTPError)
    answer = next((cause for cause in _causes(error) if isinstance(cause, errors.HfHubHTTPError)), None)
    return answer is not None and type(answer) in kinds and answer.response.status_code == 404


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
