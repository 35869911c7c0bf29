"""One child under production's conditions: a read-only tree, the shield and, as root, a slot's uid."""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from stdiobox.counters import Counters
from stdiobox.daemon import launch
from stdiobox.daemon.spawning import open_spawner
from stdiobox.egress.shield import open_shield
from stdiobox.instances.starter import Starter
from stdiobox.kinds import kind_of
from stdiobox.processes import owners, spawner_client
from stdiobox.processes.children import Slots, Spawner
from stdiobox.processes.handover import Handover, InstalledServer
from stdiobox.processes.install.installer import tree_of
from stdiobox.processes.root import run_dir, uids
from stdiobox.provider.descriptor import Provider
from stdiobox.settings import Settings
from stdiobox.store.records import AuditRow


@dataclass(frozen=True)
class Stage:
    """`tree` is where the child's code lies, if it was installed. With `why_shared` it keeps our uid."""

    settings: Settings
    provider: Provider
    server: InstalledServer
    tree: Path | None
    why_shared: str = ""

    @asynccontextmanager
    async def starter(self, record: Callable[[AuditRow], None]) -> AsyncIterator[Starter]:
        settings, provider = self.settings, self.provider
        async with self._spawner() as spawner, open_shield(settings, spawner, record) as shield:
            yield Starter(provider, spawner, Slots(), shield, settings, Counters())

    def _spawner(self) -> AbstractAsyncContextManager[Spawner]:
        return open_spawner(self.settings, [self.provider]) if self.why_shared else self._root_spawner()

    @asynccontextmanager
    async def _root_spawner(self) -> AsyncIterator[Spawner]:
        ready, claimed = {self.provider.name: self.server}, launch.claim_uids(owners.WRAPPER_UID)
        homes = run_dir.claim(str(self.settings.run_dir))
        try:
            control, pid = launch.start_spawner(ready, claimed, homes)
            async with spawner_client.connect(control, Handover(homes, ready, {}, pid)) as spawner:
                yield spawner
        finally:
            homes.release()
            os.close(claimed.lock)


@contextmanager
def open_stage(settings: Settings, provider: Provider) -> Iterator[Stage]:
    """Installs the server into the settings' cache, where it stays. Blocks, and raises Refusal."""
    with tempfile.TemporaryDirectory(prefix="stdio-box-rehearsal-") as scratch:
        os.chmod(scratch, 0o711)
        # A shell that is set up for a running box must not choose the command or lower the shield.
        settings = replace(settings, run_dir=Path(scratch, "run"), command="", shield=Settings().shield)
        kind = kind_of(provider, settings)
        server, recipe = kind.ensure_installed(), kind.recipe()
        stage = Stage(settings, provider, server, tree_of(recipe, settings.cache_dir) if recipe else None)
        program = recipe.runtime if recipe else server.program.argv[0]
        ours = [] if recipe or provider.egress is None or not provider.egress.always else owners.our_code()
        try:
            owners.check_reach(uids.PROBE_UID, [Path(scratch), Path(program), *ours])
        except owners.NoIsolation as reason:
            stage = replace(stage, why_shared=str(reason))
        if recipe and stage.tree and not stage.why_shared:
            # The cache may lie in root's home, which a slot's uid cannot enter.
            copy = Path(shutil.copytree(stage.tree, Path(scratch, "tree"), True, copy_function=_link_or_copy))
            stage = replace(stage, server=replace(server, program=recipe.program(copy)), tree=copy)
        yield stage


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
