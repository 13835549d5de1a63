{{- if eq .Values.host "coder" }}
{{- /* The pod of Coder's chart, which has no securityContext of its own. */}}
apiVersion: v1
kind: Pod
metadata: {name: coder}
spec:
  initContainers: {{ toJson .Values.coder.initContainers }}
  volumes: {{ toJson .Values.coder.volumes }}
  containers:
    - name: app
      image: hashicorp/terraform:1.15.5
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
        allowPrivilegeEscalation: false
        # This one is not the chart's default, but a restricted namespace needs it.
        capabilities: {drop: [ALL]}
      volumeMounts: {{ toJson .Values.coder.volumeMounts }}
      env: {{ toJson .Values.coder.env }}
{{- end }}
