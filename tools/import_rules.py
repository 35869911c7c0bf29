"""Two contracts that import-linter lacks."""

import sys
from graphlib import CycleError, TopologicalSorter

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class _Listing(Contract):
    def render_broken_contract(self, check: ContractCheck) -> None:
        for line in check.metadata["faults"]:
            output.print_error(line)


class OnlyStdlib(_Listing):
    package = fields.StringField()

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        own = {str(self.package), *graph.find_descendants(str(self.package))}
        faults = [
            f"{module} imports {imported}"
            for module in sorted(own)
            for imported in graph.find_modules_directly_imported_by(module) - own
            if imported not in sys.stdlib_module_names
        ]
        return ContractCheck(kept=not faults, metadata={"faults": faults})


class NoCycles(_Listing):
    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        try:
            TopologicalSorter(
                {m: graph.find_modules_directly_imported_by(m) for m in graph.modules}
            ).prepare()
        except CycleError as cycle:
            return ContractCheck(kept=False, metadata={"faults": [" <- ".join(cycle.args[1])]})
        return ContractCheck(kept=True)
