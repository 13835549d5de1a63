apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-fetch
  labels: {{- include "providerfs.labels" . | nindent 4 }}
data:
  ca.pem: {{ .Values.fetch.caBundle | quote }}
  blocks: |
    # PACKAGE[@CONSTRAINT] # REASON
    {{- range .Values.block }}
    {{- $package := required "each item of block needs a package" .package }}
    {{- include "providerfs.checkRule" (toString $package) }}
    {{ regexReplaceAll "\\s+" (printf "%s # %v" $package (required "each item of block needs a reason" .reason)) " " }}
    {{- end }}
  {{- range $name, $text := .Values.fetch.lockFiles }}
  {{ printf "%s.lock.hcl" $name | quote }}: {{ $text | quote }}
  {{- end }}
