"""import-linter holds the packages in layers. This looks for cycles between their modules."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def check_acyclic(graph):
    """grimp sees the imports in functions and under TYPE_CHECKING too."""
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    TopologicalSorter(imports).prepare()


def test_no_modules_import_each_other():
    graph = grimp.build_graph("inferry", cache_dir=None)
    check_acyclic(graph)

    graph.add_import(importer="inferry.transport.connections", imported="inferry.transport.grpc")
    with pytest.raises(CycleError):
        check_acyclic(graph)
