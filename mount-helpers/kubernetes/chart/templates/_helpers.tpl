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

{{- define "providerfs.scheduling" -}}
automountServiceAccountToken: false
{{- /* A new pod needs room beside the old one, and an evicted driver would leave its clients unable to end. */}}
priorityClassName: {{ .Values.priorityClassName | default (ternary "system-node-critical" "" (not (empty (.Values.csi).enabled))) | quote }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
affinity: {{ toJson .Values.affinity }}
{{- end }}

{{/*
With the driver, a node's old pod goes only when its new one is ready. So some pod always has the mount's
connection, in whatever order the two DaemonSets roll, and an image that cannot start replaces nothing. An old pod that is not ready
is deleted at once, and for that case the driver waits for its successor by itself.
*/}}
{{- define "providerfs.updates" -}}
updateStrategy:
  type: {{ .Values.updateStrategy }}
{{- if and (.Values.csi).enabled (eq .Values.updateStrategy "RollingUpdate") }}
  rollingUpdate: {maxUnavailable: 0, maxSurge: {{ .Values.csi.nodesAtOnce | default 1 | toJson }}}
{{- end }}
{{- end }}

{{/* `helm upgrade --reuse-values` leaves out the defaults of values that an earlier chart lacked. */}}
{{- define "providerfs.driverName" -}}
{{ .Values.csi.driverName | default "providerfs" }}
{{- end }}

{{/* A rule that the mount cannot read would hold back every release that it may cover, on every node. */}}
{{- define "providerfs.checkRule" -}}
{{- $address := `([\w*.-]+(:\d+)?/)?([\w*-]+/)?[\w*-]+` }}
{{- $version := `v?\d+(\.\d+){0,2}(-[\w.-]+)?(\+[\w.-]+)?` }}
{{- $range := printf `(!=|>=?|<=?|~>) *%s` $version }}
{{- $versions := printf `(= *)?%s|v?(\d+\.){0,2}\*|v?(\d+\.){1,2}x|%s( *, *%s)*` $version $range $range }}
{{- if not (regexMatch (printf `^ *%s(( *@ *| +)(%s))? *$` $address $versions) .) }}
{{- fail (printf "cannot read the package %q in block: write it as acme/demo, acme/demo@1.2.3 or acme/*@>= 1.0, < 2.0" .) }}
{{- end }}
{{- end }}
