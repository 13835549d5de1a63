{{- if eq .Values.host "coder" }}
apiVersion: v1
kind: Pod
metadata: {name: coder}
spec:
  securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  initContainers: {{ toJson .Values.coder.initContainers }}
  volumes: {{ toJson .Values.coder.volumes }}
  containers:
    - name: app
      image: hashicorp/terraform:1.15.5
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      securityContext: {runAsUser: 1000, runAsGroup: 1000, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts: {{ toJson .Values.coder.volumeMounts }}
      env: {{ toJson .Values.coder.env }}
{{- end }}
