{{- if eq .Values.host "atlantis" }}
apiVersion: v1
kind: Pod
metadata: {name: atlantis}
spec:
  securityContext: {runAsUser: 100, fsGroup: 1000}
  shareProcessNamespace: {{ .Values.statefulSet.shareProcessNamespace }}
  initContainers: {{ toJson .Values.initContainers }}
  volumes: {{ toJson .Values.extraVolumes }}
  containers:
    - name: app
      image: hashicorp/terraform:1.15.5
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      volumeMounts: {{ toJson .Values.extraVolumeMounts }}
      env:
        {{- range $name, $value := .Values.environment }}
        - {name: {{ $name }}, value: {{ $value | quote }}}
        {{- end }}
{{- end }}
