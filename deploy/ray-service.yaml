# Needs KubeRay 1.6 or later, an image built with EXTRAS=ray, and the secret of deployment.yaml.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: inferry
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
      request_timeout_s: 3600
    logging_config:
      enable_access_log: false
    applications:
      - name: inferry
        route_prefix: /
        import_path: inferry.cli.ray:build
        args:
          models: [HuggingFaceTB/SmolLM2-135M-Instruct]
          precision: int8
          threads: 2
          replicas: 1-4
  rayClusterConfig:
    rayVersion: "2.61.0" # as in the image
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # so that no replica runs there
      template:
        spec:
          enableServiceLinks: false
          securityContext: {runAsNonRoot: true}
          containers:
            - name: ray-head
              image: &image inferry:ray # yours
              env: &env
                - name: INFERRY_API_KEY
                  valueFrom:
                    secretKeyRef: {name: inferry, key: api-key}
                # What `inferry serve --ray` sets by itself. Here Serve starts before Inferry does.
                # Serve's other proxy, in Python, costs far more than a small model does.
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                # Streams that are open when a replica comes or goes would be cut after 120 s.
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "3600"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            enableServiceLinks: false
            securityContext: {runAsNonRoot: true}
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {cpu: "2", memory: 4Gi}
