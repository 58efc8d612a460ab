"""What the tests do with TensorFlow, which stays out of their own process."""

import grpc
import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)
from tensorflow_serving.config import model_server_config_pb2


def save(folder):
    """A SavedModel with a variable, and three signatures."""
    model = tf.Module()
    model.factor = tf.Variable(3.0)
    rows, texts = (
        tf.TensorSpec([None, 2], tf.float32, "x"),
        tf.TensorSpec([None], tf.string, "text"),
    )
    functions = {
        "serving_default": (lambda x: {"y": x * model.factor, "sum": tf.reduce_sum(x, 1)}, rows),
        "shout": (lambda text: {"loud": tf.strings.upper(text)}, texts),
        "complex": (lambda x: {"z": tf.complex(x, x)}, rows),
    }
    signatures = {x: tf.function(f).get_concrete_function(s) for x, (f, s) in functions.items()}
    tf.saved_model.save(model, str(folder), signatures)


def model_list(*models):
    """As TF Serving's own classes write it."""
    config = model_server_config_pb2.ModelServerConfig(model_config_list={"config": models})
    return str(config)


def predict(address, spec, inputs, outputs=()):
    """An input is an array, `make_tensor_proto`'s arguments, or a TensorProto's fields."""

    def tensor(given):
        if isinstance(given, dict):
            return given
        return tf.make_tensor_proto(*given if isinstance(given, tuple) else [given])

    tensors = {name: tensor(given) for name, given in inputs.items()}
    request = predict_pb2.PredictRequest(model_spec=spec, inputs=tensors, output_filter=outputs)
    response = _call(address, prediction_service_pb2_grpc.PredictionServiceStub, "Predict", request)
    if isinstance(response, tuple):
        return response
    assert not any(each.tensor_content for each in response.outputs.values())
    arrays = {name: tf.make_ndarray(each) for name, each in response.outputs.items()}
    return _plain(response.model_spec), arrays


def metadata(address, spec):
    request = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec=spec, metadata_field=["signature_def"]
    )
    stub = prediction_service_pb2_grpc.PredictionServiceStub
    response = _call(address, stub, "GetModelMetadata", request)
    found = get_model_metadata_pb2.SignatureDefMap()
    assert response.metadata["signature_def"].Unpack(found)
    return _plain(found)["signature_def"]


def status(address, spec):
    request = get_model_status_pb2.GetModelStatusRequest(model_spec=spec)
    response = _call(address, model_service_pb2_grpc.ModelServiceStub, "GetModelStatus", request)
    return _plain(response)["model_version_status"]


def _call(address, stub, method, request):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            return getattr(stub(channel), method)(request, timeout=120)
        except grpc.RpcError as error:
            return error.code().name, error.details()


def _plain(message):
    return MessageToDict(message, preserving_proto_field_name=True)
