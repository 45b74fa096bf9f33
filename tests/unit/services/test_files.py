"""A file's bytes, and ONNX models."""

import os

import numpy as np
import pytest

import bridge
from tests.support.common import MiB
from tests.support.observe import address, in_arena
from tests.support.processes import cli

BYTES = np.random.default_rng(0).bytes(MiB + 3)


def test_a_file_is_loaded_once_and_again_when_it_changes(own, module_worker, peer, tmp_path):
    (path := tmp_path / "módel.bin").write_bytes(BYTES)
    (link := tmp_path / "link").symlink_to(path)
    data = bridge.load_file(path, client=own)
    assert data == BYTES and data.readonly and in_arena(address(np.asarray(data)))
    used_bytes = own.stats().used_bytes
    other = peer(module_worker)
    assert other(f"len(data := bridge.load_file({str(link)!r}, client=client))") == len(BYTES)
    assert own.stats().used_bytes == used_bytes
    for contents in (BYTES[::-1], b"short", b""):
        path.write_bytes(contents)
        assert bridge.load_file(str(path), client=own) == contents
    assert data == BYTES


def test_what_is_no_file_is_refused_at_once(own, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", "/proc/self/status"):
        with pytest.raises(bridge.BadRequest, match=r"regular file|no fixed size"):
            bridge.load_file(path, client=own)
    with pytest.raises(FileNotFoundError):
        bridge.load_file(tmp_path / "absent", client=own)


def test_the_commands_take_any_file_as_it_is(own, module_worker, tmp_path):
    def run(*arguments):
        return cli(*map(str, arguments), "--endpoint", module_worker.endpoint)

    (path := tmp_path / "looks-like.npy").write_bytes(BYTES)
    assert run("put", "--raw", path, "--name", "raw").returncode == 0
    assert own.get("raw").tobytes() == BYTES
    assert run("get", "raw", "--raw", "-o", tmp_path / "copy").returncode == 0
    assert (tmp_path / "copy").read_bytes() == BYTES
    assert "--raw" in run("put", tmp_path / "copy").stderr
    assert "directory" in run("put", "--raw", tmp_path).stderr
    os.mkfifo(tmp_path / "pipe")
    assert "regular file" in run("put", "--raw", tmp_path / "pipe").stderr


@pytest.fixture
def inference_session():
    pytest.importorskip("onnxruntime")
    from bridge.integrations.onnx import inference_session

    return inference_session


def save_model(path, scale, size=64, **options):
    onnx = pytest.importorskip("onnx")
    helper = onnx.helper
    weights = onnx.numpy_helper.from_array(np.eye(size, dtype=np.float32) * scale, "w")
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1, size]) for n in "xy")
    graph = helper.make_graph([helper.make_node("MatMul", "xw", "y")], "g", [x], [y], [weights])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, path, **options)


def scale_of(session, size=64):
    return session.run(None, {"x": np.ones((1, size), np.float32)})[0][0, 0]


def test_a_session_follows_its_files(own, inference_session, tmp_path):
    path, weights = tmp_path / "model.onnx", tmp_path / ("w" * 200)
    save_model(path, 2, save_as_external_data=True, location=weights.name)
    first = inference_session(path, client=own, intra_op_num_threads=1)
    weights.write_bytes((np.eye(64, dtype=np.float32) * 3).tobytes())
    assert scale_of(inference_session(path, client=own)) == 3 and scale_of(first) == 2
    first.set_providers(["CPUExecutionProvider"])  # which makes the session again
    assert scale_of(first) == 2
    save_model(path, 4, size=2)  # so small that it has no weights apart
    assert scale_of(inference_session(path, client=own), 2) == 4
    with pytest.raises(bridge.BadRequest, match="threads: expected an attribute"):
        inference_session(path, client=own, threads=1)
    with pytest.raises(bridge.BadRequest, match="providers: only"):
        inference_session(path, client=own, providers=["CUDAExecutionProvider"])
    with pytest.raises(bridge.UnsupportedType, match="inference_session"):
        own.put({"session": first})
    path.write_bytes(b"no model")
    with pytest.raises(Exception, match="Error parsing message"):
        inference_session(path, client=own)


def test_only_the_first_process_optimises_a_model(inference_session, worker, peer, tmp_path):
    save_model(path := tmp_path / "model.onnx", 2)
    readers = [peer(worker), peer(worker)]
    has_optimised = [
        reader(f"""
            import sys
            from bridge.integrations.onnx import inference_session
            session = inference_session({str(path)!r}, client=client)
            "onnx" in sys.modules
        """)
        for reader in readers
    ]
    assert has_optimised == [True, False]


def test_a_model_of_links_as_a_hubs_cache_has_it(own, inference_session, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    save_model(snapshot / "model.onnx", 2, save_as_external_data=True, location="model.onnx_data")
    for number, path in enumerate(list(snapshot.iterdir())):
        path.symlink_to(path.rename(blobs / str(number)))
    assert scale_of(inference_session(snapshot / "model.onnx", client=own)) == 2


def test_weights_inside_branches_are_shared_too(own, inference_session, tmp_path):
    onnx = pytest.importorskip("onnx")
    helper, branches = onnx.helper, {}
    for name, scale in (("then_branch", 2), ("else_branch", 3)):
        save_model(path := tmp_path / "model.onnx", scale)
        branches[name] = branch = onnx.load(path).graph
        branch.output.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [64, 64]))
        del branch.input[:]
    save_model(path, 1)
    graph = (model := onnx.load(path)).graph
    del graph.initializer[:], graph.node[:]
    graph.input.append(helper.make_tensor_value_info("c", onnx.TensorProto.BOOL, []))
    graph.output[0].name = "result"
    graph.node.append(helper.make_node("If", ["c"], ["result", "weight"], **branches))
    onnx.save(model, path)
    session = inference_session(path, client=own)
    for choice, scale in ((True, 2), (False, 3)):
        inputs = {"x": np.ones((1, 64), np.float32), "c": np.array(choice)}
        assert session.run(None, inputs)[0][0, 0] == scale
    assert session._bridge_weights.size >= 2 * 64 * 64 * 4


@pytest.mark.slow
def test_a_pretrained_model_has_the_same_outputs_and_no_weights_of_its_own(
    own, inference_session, module_worker, peer
):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"the model cannot be fetched: {error}")
    ids = np.arange(1000, 1016)[None]
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    (output,) = inference_session(path, client=own).run(None, inputs)
    options = onnxruntime.SessionOptions()
    (expected,) = onnxruntime.InferenceSession(path, options).run(None, inputs)
    np.testing.assert_allclose(output, expected, atol=1e-5)
    options.add_session_config_entry("session.disable_prepacking", "1")
    (expected,) = onnxruntime.InferenceSession(path, options).run(None, inputs)
    np.testing.assert_array_equal(output, expected)
    gained = peer(module_worker)(f"""
        from bridge.integrations.onnx import inference_session
        from tests.support.observe import private_bytes
        before = private_bytes()
        session = inference_session({path!r}, client=client)
        private_bytes() - before
    """)
    assert gained < 10 * MiB < os.path.getsize(path) / 8
