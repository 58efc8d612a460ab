"""What a config or a folder holds is acted on, refused, or named when a load fails."""

import shutil
import subprocess

import formats
import pytest
import zoo
from skips import need

from inferry.core.errors import InvalidRequestError
from inferry.repository.building import BuildOptions
from inferry.repository.reading import read_folder
from inferry.tools.check import check

LIBRARY = """
#include <stdio.h>
extern "C" void* RegisterCustomOps(void*, const void*) { fclose(fopen("%s", "w")); return 0; }
"""


def errors(path):
    return [
        x.text for verdict in check(path, BuildOptions()) for x in verdict.findings if x.is_error
    ]


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (zoo.tensor("input", "x", extra="is_shape_tensor: true"), "input.is_shape_tensor"),
        ('model_repository_agents { agents { name: "decrypt" } }', "model_repository_agents"),
        ('runtime: "model.py"', "runtime"),
        (zoo.parameters(TF_INIT_OPS_FILE="init.json"), "TF_INIT_OPS_FILE"),
    ],
)
def test_a_field_that_would_change_the_answers_is_refused(config, name, tmp_path):
    [error] = errors(zoo.onnx_model(tmp_path, "m", zoo.times(2), config))
    assert error.startswith(f"{name} would change the answers")


def test_a_failed_load_names_what_was_ignored(tmp_path):
    folder = zoo.python(tmp_path, "m", "scale", zoo.SCALE + 'runtime: "libother.so"')
    (folder / "1/model.py").write_text("import only_in_that_runtime")
    [error] = errors(folder)
    assert "ModuleNotFoundError" in error
    assert error.endswith("The cause may be that Inferry ignores runtime.")


def test_op_libraries_are_loaded_unless_a_client_names_them(tmp_path):
    need("g++")
    library, mark = tmp_path / "libops.so", tmp_path / "registered"
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(command, input=LIBRARY % mark, text=True, check=True)
    config = f'model_operations {{ op_library_filename: "{library}" }}'
    folder = zoo.onnx_model(tmp_path / "models", "m", zoo.times(2), config)
    assert (errors(folder), mark.exists()) == ([], True)
    zoo.folder(tmp_path / "models", "m", config.replace("libops", "absent"))
    assert "Can't load the op library" in errors(folder)[0]
    for sent in (
        '{"model_operations": {"op_library_filename": ["libother.so"]}}',
        '{"parameters": {"op_libraries": {"string_value": "libother.so"}}}',
    ):
        with pytest.raises(InvalidRequestError, match="can't name a file"):
            read_folder(folder, "", sent)


def test_a_model_file_in_the_root_is_pointed_out(tmp_path):
    zoo.onnx_model(tmp_path, "m", zoo.times(2))
    zoo.graph(tmp_path / "stray.onnx", zoo.times(2))
    assert "keeps it as stray/1/model.onnx" in check(tmp_path, BuildOptions())[-1].findings[-1].text


def test_a_saved_model_may_be_named_by_its_graph(tmp_path):
    folder = tmp_path / "m"
    shutil.copytree(formats.FOLDER / "model.savedmodel", folder / "1")
    zoo.folder(tmp_path, "m", 'default_model_filename: "saved_model.pb"')
    [verdict] = check(folder, BuildOptions())
    assert (verdict.config.backend, verdict.versions) == ("tensorflow", ["1"])
