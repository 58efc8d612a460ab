import numpy as np
import triton_python_backend_utils as pb_utils
from pictures import prepare


class TritonPythonModel:
    def execute(self, requests):
        return [self.decode(request) for request in requests]

    def decode(self, request):
        jpegs = pb_utils.get_input_tensor_by_name(request, "jpeg").as_numpy()
        try:
            pixels = np.stack([prepare(jpeg) for jpeg in jpegs.ravel()])
        except OSError:
            error = pb_utils.TritonError("This is no whole JPEG.", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse([pb_utils.Tensor("pixels", pixels)])
