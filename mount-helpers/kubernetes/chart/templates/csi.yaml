{{- if (.Values.csi).enabled }}
{{- $kubelet := .Values.csi.kubeletDir | default "/var/lib/kubelet" | clean }}
{{- $labels := dict "app.kubernetes.io/name" "providerfs-csi" "app.kubernetes.io/instance" .Release.Name | toJson }}
{{- $namespaces := .Values.csi.installNamespaces | default list }}
{{- $namespaces = kindIs "slice" $namespaces | ternary $namespaces (list $namespaces) | compact }}
{{- range $namespaces }}
{{- if not (and (kindIs "string" .) (regexMatch "^ *[A-Za-z0-9*-]+ *$" (toString .))) }}
{{- fail (printf "csi.installNamespaces has %v; give a list of namespaces' names, and put a number in quotes" .) }}
{{- end }}
{{- end }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ include "providerfs.driverName" . | quote }}
  labels: {{- include "providerfs.labels" . | nindent 4 }}
spec:
  attachRequired: false
  volumeLifecycleModes: [Ephemeral]
  # The kubelet then names the pod's namespace, over whatever its author has written.
  podInfoOnMount: true
  # Otherwise the kubelet would try to change the owner of every file in the cache.
  fsGroupPolicy: None
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-csi
  labels: {{ $labels }}
spec:
  selector:
    matchLabels: {{ $labels }}
  {{- include "providerfs.updates" . | nindent 2 }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      {{- include "providerfs.scheduling" . | nindent 6 }}
      # It waits up to 2 minutes for its successor.
      terminationGracePeriodSeconds: 130
      containers:
        - name: driver
          {{- include "providerfs.image" . | nindent 10 }}
          args:
            - csi
            - --log-format=json
            - --node=$(NODE)
            - {{ printf "--name=%s" (include "providerfs.driverName" .) | quote }}
            - {{ printf "--kubelet-dir=%s" $kubelet | quote }}
            - --wrapper-dir=/wrapper
            - --ready-port=9743
            {{- range $namespaces }}
            - {{ printf "--install-namespace=%s" . | quote }}
            {{- end }}
            {{- range .Values.csi.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: TF_PLUGIN_CACHE_DIR, value: /providerfs/cache}
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          # It is ready while it holds the connection. It has no liveness probe, because a restart would let go of that.
          readinessProbe:
            tcpSocket: {port: 9743}
            periodSeconds: 2
          resources: {{ .Values.csi.resources | default (dict "requests" (dict "cpu" "10m" "memory" "32Mi")) | toJson }}
          volumeMounts:
            - {name: store, mountPath: /store}
            - {name: shared, mountPath: /providerfs, mountPropagation: Bidirectional}
            - {name: wrapper, mountPath: /wrapper}
            - {name: pods, mountPath: {{ printf "%s/pods" $kubelet | quote }}, mountPropagation: Bidirectional}
            - {name: registry, mountPath: {{ printf "%s/plugins_registry" $kubelet | quote }}}
      volumes:
        {{- range list "store" "shared" "wrapper" }}
        - {name: {{ . }}, hostPath: {path: {{ printf "%s/%s" $.Values.hostPath . | quote }}, type: DirectoryOrCreate}}
        {{- end }}
        - {name: pods, hostPath: {path: {{ printf "%s/pods" $kubelet | quote }}, type: Directory}}
        - {name: registry, hostPath: {path: {{ printf "%s/plugins_registry" $kubelet | quote }}, type: Directory}}
{{- end }}
