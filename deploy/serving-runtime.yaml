# For an InferenceService whose storageUri holds a Triton model repository.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: inferry
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8002"
  protocolVersions: [v2, grpc-v2]
  # None is chosen automatically: an InferenceService says `runtime: inferry`.
  supportedModelFormats:
    - {name: triton, version: "2"}
    - {name: onnx, version: "1"}
  containers:
    - name: kserve-container
      image: inferry:latest # yours, built from the Dockerfile
      imagePullPolicy: IfNotPresent
      args:
        - serve
        - --model-repository=/mnt/models
        - --http-port=8080
        - --grpc-port=9000
        - --metrics-port=8002
        - --log-format=json
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {cpu: "2", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
