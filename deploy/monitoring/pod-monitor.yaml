# Has the Prometheus Operator scrape the pods of ../deployment.yaml, as the job "inferry".
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: inferry
spec:
  jobLabel: app
  selector:
    matchLabels: {app: inferry}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: inferry, key: api-key}
