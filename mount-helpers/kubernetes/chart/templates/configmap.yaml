apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-fetch
  labels: {{- include "providerfs.labels" . | nindent 4 }}
data:
  ca.pem: {{ .Values.fetch.caBundle | quote }}
  {{- range $name, $text := .Values.fetch.lockFiles }}
  {{ printf "%s.lock.hcl" $name | quote }}: {{ $text | quote }}
  {{- end }}
