"""Bring `checkpoint.url` up to date with the run folder: what to upload, in which order, and what to delete."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from longcarry.configs.load import HISTORY
from longcarry.configs.schema import Config
from longcarry.launch.checkpoint import remote, urls
from longcarry.launch.checkpoint.format import KEEP, RECORD, Damaged, by_step, is_permanent, read_checkpoint
from longcarry.launch.run.history import history_bytes, read_history
from longcarry.launch.run.run_url import RUN_FILES, RUN_FOLDERS, is_superseded, starts_unknown_at
from longcarry.launch.runtime.console import say

# The newest checkpoint and one that is kept for good, so that on a slow link neither kind waits for ever.
UPLOADS_A_ROUND = 2


class Mirror:
    """Only the first rank has one. `upload_files` has all ranks upload the files of a step's checkpoint."""

    def __init__(self, url: str, config: Config, upload_files: Callable[[int], None]) -> None:
        self.url = url
        self.newest_step = 0  # that of the newest checkpoint known to be at the URL
        self._run_dir = config.run_folder
        self._config = config.checkpoint
        self._upload_files = upload_files
        self._history = read_history(self._run_dir)
        self._damaged: set[int] = set()
        self._versions: dict[Path, tuple[int, int]] = {}  # the size and time of each run file when it was uploaded

    def update(self, sound_step: int) -> bool:
        """Do one round, and return whether it left nothing to do. The weights of `sound_step` have proved sound."""
        self._announce_starts()
        uploaded = remote.complete_by_step(self.url)
        self.newest_step = max(uploaded, default=0)
        due = self._due(uploaded)
        for step, path in due[:UPLOADS_A_ROUND]:
            try:
                self._upload(step, path)
            except Damaged as error:
                say(f"WARNING: {path.name} is not uploaded, as {error}")
                self._damaged.add(step)
        self._prune(sound_step)
        return len(due) <= UPLOADS_A_ROUND

    def _announce_starts(self) -> None:
        unknown = starts_unknown_at(self.url, self._history)
        if not unknown:
            return
        for step, url in remote.complete_by_step(self.url).items():
            if is_superseded(step, unknown):
                remote.set_aside(url)
        urls.write(f"{self.url}/{HISTORY}", history_bytes(self._history))
        self._upload_run_files()

    def _due(self, uploaded: dict[int, str]) -> list[tuple[int, Path]]:
        """The newest checkpoint, and those that are kept for good. Any other has been overtaken."""
        saved = by_step(self._run_dir / "checkpoints")
        due = []
        for step, path in reversed(saved.items()):
            if step not in uploaded and step not in self._damaged:
                with suppress(Damaged):  # it may just have been pruned
                    if step == max(saved) or is_permanent(path, self._config):
                        due.append((step, path))
        return due

    def _upload(self, step: int, path: Path) -> None:
        checkpoint = read_checkpoint(path)  # its lock keeps the run from pruning it meanwhile
        self._upload_files(step)
        starts_unknown_at(self.url, self._history)  # another job may have taken the run over meanwhile
        self._upload_run_files()
        remote.complete_upload(checkpoint, remote.url_of(self.url, step))
        self.newest_step = max(self.newest_step, step)

    def _upload_run_files(self) -> None:
        paths = [self._run_dir / name for name in RUN_FILES]
        for folder in RUN_FOLDERS:
            paths += (self._run_dir / folder).glob("*")
        for path in filter(Path.is_file, paths):
            status = path.stat()
            version = (status.st_size, status.st_mtime_ns)
            if self._versions.get(path) != version:
                urls.write(f"{self.url}/{path.relative_to(self._run_dir)}", path.read_bytes())
                self._versions[path] = version

    def _prune(self, sound_step: int) -> None:
        """Delete what unfinished uploads have left, and the checkpoints that newer, sound ones replace."""
        contents = remote.contents_by_step(self.url)
        sound = [step for step, names in contents.items() if RECORD in names and step <= sound_step]
        replaced = sound[: -self._config.keep]
        saved = by_step(self._run_dir / "checkpoints")
        for step, names in contents.items():
            url = remote.url_of(self.url, step)
            if RECORD not in names:
                remote.remove(url)
            elif KEEP in names:
                continue
            elif step in saved and (saved[step] / KEEP).exists():
                urls.write(f"{url}/{KEEP}", (saved[step] / KEEP).read_bytes())
            elif step in replaced:
                with suppress(Damaged):  # a damaged one stays, as it may have been a milestone
                    if not (self._config.is_milestone(step) or remote.read_record(url).milestone):
                        remote.remove(url)
