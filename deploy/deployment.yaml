# First:  kubectl create secret generic inferry --from-literal=api-key="$(openssl rand -hex 16)"
# /metrics needs the key too. Give Prometheus that secret, as its `authorization` credentials.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferry
spec:
  replicas: 2
  selector:
    matchLabels: {app: inferry}
  template:
    metadata:
      labels: {app: inferry}
    spec:
      automountServiceAccountToken: false
      # Else a Service named inferry-http would set INFERRY_HTTP_PORT, to an address.
      enableServiceLinks: false
      # More than the preStop sleep and --drain-seconds together.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: inferry
          image: inferry:latest # yours, built from the Dockerfile
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --precision=int8
            - --http-port=8000
            - --drain-seconds=30
            - --log-format=json
          env:
            - name: INFERRY_API_KEY
              valueFrom:
                secretKeyRef: {name: inferry, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          # The port answers while the models load, so a long download needs no startup probe
          # of its own. This one only waits for Python.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # SIGTERM closes the port, so the Service must have stopped sending by then.
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi} # from which Inferry takes its threads and its cache
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/inferry} # downloads
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm} # large arrays for workers
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: inferry
spec:
  selector: {app: inferry}
  ports:
    - {name: http, port: 8000, targetPort: http}
