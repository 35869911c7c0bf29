"""The held program: runs a step in private staging, and lets only masked output out."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from stdiobox.kinds.cli import safe_paths
from stdiobox.kinds.cli.errors import HeldRefusal, Reason
from stdiobox.kinds.cli.grammar import File, Value
from stdiobox.kinds.cli.runner import invocation, process
from stdiobox.kinds.cli.runner.home import Home
from stdiobox.provider.held import CliServer, Step

SHOWN_CHARACTERS = 2000


@dataclass(frozen=True)
class StepResult:
    """`complaint` is the end of what a failed run said. Only a run with status 0 has `outputs`."""

    status: int
    stdout: str
    complaint: str = ""
    outputs: Mapping[str, File] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class HeldProgram:
    server: CliServer
    fields: Mapping[str, str] = dataclasses.field(repr=False)
    home: Home
    staging: Path
    inherited: Mapping[str, str] = dataclasses.field(repr=False)

    async def run(self, step: Step, values: Mapping[str, Value]) -> StepResult:
        try:
            with tempfile.TemporaryDirectory(dir=self.staging, ignore_cleanup_errors=True) as name:
                finished = await self._run_in(Path(name), step, values)
                return self._outcome(Path(name), step, values, finished)
        except OSError as error:
            message = f"The box could not stage the run: {error.strerror}."
            raise HeldRefusal(Reason.CANNOT_RUN, message, "Check the free space of BOX_RUN_DIR.") from None

    async def _run_in(self, stage: Path, step: Step, values: Mapping[str, Value]) -> process.Finished:
        def file_of(field: str) -> str:
            return _place(stage / "fields" / field, self.fields[field].encode())

        scalars = {name: _stage(stage / "files" / name, value) for name, value in values.items()}
        rendered = invocation.render(step, self.server.env, {**self.fields, **scalars}, file_of)
        # A script's interpreter is often installed beside it.
        path = f"{os.path.dirname(self.server.program)}:{self.inherited.get('PATH', os.defpath)}"
        env = {
            **self.inherited,
            "PATH": path,
            **rendered.env,
            "HOME": str(self.home.path),
            "TMPDIR": str(stage),
        }
        try:
            return await process.run(
                [self.server.program, *rendered.arguments],
                env=env,
                cwd=stage,
                stdin=rendered.stdin,
                seconds=step.timeout_seconds,
                max_bytes=step.max_output_bytes,
            )
        finally:
            self.home.refresh()

    def _outcome(
        self, stage: Path, step: Step, values: Mapping[str, Value], finished: process.Finished
    ) -> StepResult:
        stdout = self.home.hide(finished.stdout).decode(errors="replace")
        if finished.status != 0:
            stderr, mask = finished.stderr.decode(errors="replace"), self.home.mask
            masked = (
                mask.head(stderr) if len(finished.stderr) == process.KEPT_STDERR_BYTES else mask.text(stderr)
            )
            return StepResult(finished.status, stdout, (masked.strip() or stdout.strip())[-SHOWN_CHARACTERS:])
        outputs = {
            name: File(value.name, self.home.hide(_collect(stage, name, value.name, step.max_output_bytes)))
            for name, value in values.items()
            if isinstance(value, PurePosixPath)
        }
        return StepResult(0, stdout, outputs=outputs)


def _stage(directory: Path, value: Value) -> invocation.Scalar:
    """Each file has a directory to itself, so that two of them can share a base name."""
    if isinstance(value, File):
        return _place(directory / value.name, value.content)
    if isinstance(value, PurePosixPath):
        directory.mkdir(parents=True)
        return str(directory / value.name)
    return value


def _place(path: Path, content: bytes) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return str(path)


def _collect(stage: Path, parameter: str, name: str, max_bytes: int) -> bytes:
    try:
        with safe_paths.directory(stage) as root:
            return safe_paths.read(root, PurePosixPath("files", parameter, name), max_bytes)
    except HeldRefusal as refusal:
        if refusal.reason is Reason.INPUT_TOO_LARGE:
            message = f"The output {parameter} is larger than {max_bytes} bytes."
            raise HeldRefusal(Reason.OUTPUT_TOO_LARGE, message, "Raise max_output_bytes.") from None
        message = f"The program reported success, but left no regular file for {parameter}."
        raise HeldRefusal(Reason.OUTPUT_MISSING, message, process.MAY_HAVE_RUN) from None
