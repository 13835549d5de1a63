{{- if and .Values.metrics.enabled .Values.metrics.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "providerfs.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "providerfs.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
