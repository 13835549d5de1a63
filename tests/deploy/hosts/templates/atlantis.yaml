{{- if eq .Values.host "atlantis" }}
{{- /* The pod of the Atlantis chart 6.9, with readOnlyRootFilesystem. That chart always sets PATH, before `environment`. */}}
apiVersion: v1
kind: Pod
metadata: {name: atlantis}
spec:
  securityContext: {runAsUser: 100, fsGroup: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  shareProcessNamespace: {{ (.Values.statefulSet).shareProcessNamespace | default false }}
  initContainers: {{ toJson .Values.initContainers }}
  volumes:
    - {name: atlantis-data, persistentVolumeClaim: {claimName: atlantis-data}}
    - {name: atlantis-home-dir, emptyDir: {}}
    - {name: tmp-dir, emptyDir: {}}
    {{- toYaml .Values.extraVolumes | nindent 4 }}
  containers:
    - name: app
      image: localhost/atlantis:1
      securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
      volumeMounts:
        - {name: atlantis-data, mountPath: /atlantis-data}
        - {name: atlantis-home-dir, mountPath: /home/atlantis}
        - {name: tmp-dir, mountPath: /tmp}
        {{- toYaml .Values.extraVolumeMounts | nindent 8 }}
      env:
        - name: PATH
          value: {{ with .Values.extraPath }}{{ . }}:{{ end }}/plugins:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
        {{- range $name, $value := .Values.environment }}
        - {name: {{ $name }}, value: {{ $value | quote }}}
        {{- end }}
        - {name: ATLANTIS_DATA_DIR, value: /atlantis-data}
{{- end }}
