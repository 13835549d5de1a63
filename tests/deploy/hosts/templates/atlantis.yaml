{{- if eq .Values.host "atlantis" }}
apiVersion: v1
kind: Pod
metadata: {name: atlantis}
spec:
  securityContext: {runAsUser: 100, fsGroup: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  shareProcessNamespace: {{ (.Values.statefulSet).shareProcessNamespace | default false }}
  initContainers: {{ toJson .Values.initContainers }}
  volumes: {{ toJson .Values.extraVolumes }}
  containers:
    - name: app
      image: hashicorp/terraform:1.15.5
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts: {{ toJson .Values.extraVolumeMounts }}
      env:
        {{- range $name, $value := .Values.environment }}
        - {name: {{ $name }}, value: {{ $value | quote }}}
        {{- end }}
{{- end }}
