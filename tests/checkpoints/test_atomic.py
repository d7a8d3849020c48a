"""After a completed, failed or killed save, the directory holds one complete checkpoint and the user's files."""

import concurrent.futures
import itertools
import os
import shutil
import signal
import sys

import pytest
import torch

import qfx
from tests.checkpoints.common import assert_same_tensors, build_on_meta, create_quantized_model
from tests.language_models import create_llama

resource = pytest.importorskip("resource")
USER_FILES = {"README.md": "mine", "model.fp16.safetensors": "mine too", "adapter_model.safetensors": "and this"}


def write_user_files(directory):
    for name, text in USER_FILES.items():
        (directory / name).write_text(text)


def list_checkpoint_files(directory):
    assert {name: (directory / name).read_text() for name in USER_FILES} == USER_FILES
    return sorted(set(os.listdir(directory)) - set(USER_FILES))


def kill_save_at_step(step, save):
    """Runs `save` in a child that is killed before its `step`th file system change. Returns whether it was killed."""
    if (child := os.fork()) == 0:
        count = itertools.count()

        def audit_hook(event, arguments):
            is_change = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod")
            if is_change and next(count) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
            sys.addaudithook(audit_hook)
            save()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("old_size", "new_size"), [("80KB", "70KB"), ("1GB", "70KB")])
def test_save_killed_at_any_step_leaves_a_complete_checkpoint(old_size, new_size, tmp_path):
    old, new = qfx.quantize(create_llama(), "int8"), qfx.quantize(create_llama(), "int4", calibration=None)
    new.config.rms_norm_eps = 1e-3
    old.save_pretrained(tmp_path / "old", max_shard_size=old_size)
    new.save_pretrained(tmp_path / "new", max_shard_size=new_size)
    write_user_files(tmp_path / "old")
    loaded_new_model = []
    for step in itertools.count():
        directory = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        was_killed = kill_save_at_step(step, lambda: new.save_pretrained(directory, max_shard_size=new_size))  # noqa: B023
        model = qfx.from_pretrained(directory, disable=True)
        loaded_new_model.append(model.config.rms_norm_eps == 1e-3)
        assert_same_tensors(model, new if loaded_new_model[-1] else old)
        new.save_pretrained(directory, max_shard_size=new_size)
        assert list_checkpoint_files(directory) == sorted(os.listdir(tmp_path / "new"))
        if not was_killed:
            break
    assert (
        loaded_new_model == sorted(loaded_new_model)
        and loaded_new_model.count(False) > 2
        and loaded_new_model.count(True) > 2
    )


def test_full_disk_keeps_the_previous_checkpoint(tmp_path):
    qfx.save(old := create_quantized_model(), tmp_path)
    write_user_files(tmp_path)
    new, limits = create_quantized_model("int8"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(qfx.QfxError, match=f"cannot save to {tmp_path}"):
            qfx.save(new, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list_checkpoint_files(tmp_path) == ["model.safetensors"]
    assert_same_tensors(qfx.load(build_on_meta(), tmp_path), old)


def test_one_file_replaces_shards_while_the_model_is_mapped_from_them(tmp_path):
    create_llama().save_pretrained(tmp_path, max_shard_size="200KB")
    write_user_files(tmp_path)
    model = qfx.quantize(type(create_llama()).from_pretrained(tmp_path), skip="lm_head")
    qfx.save(model, tmp_path)
    assert list_checkpoint_files(tmp_path) == ["config.json", "generation_config.json", "model.safetensors"]
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "README.md").stat().st_mode
    assert_same_tensors(qfx.load(create_llama(), tmp_path), model)


def test_concurrent_saves_to_one_directory_are_serialized(tmp_path):
    models = {format: create_quantized_model(format) for format in ("int8", "int4", "nf4", "fp8")}
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda model: qfx.save(model, tmp_path), [*models.values()] * 3))
    model = qfx.load(build_on_meta(), tmp_path)
    assert_same_tensors(model, models[model.up.weight.format])
    assert os.listdir(tmp_path) == ["model.safetensors"]
