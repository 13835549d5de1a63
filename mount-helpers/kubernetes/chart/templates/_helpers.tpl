{{- define "providerfs.labels" -}}
app.kubernetes.io/name: providerfs
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "providerfs.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* YAML may have made a number of it, which would be printed as 1e+06. */}}
{{- define "providerfs.text" -}}
{{ if kindIs "float64" . }}{{ int64 . }}{{ else if kindIs "slice" . }}{{ join "," (toStrings .) }}{{ else }}{{ . }}{{ end }}
{{- end }}
