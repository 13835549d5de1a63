apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "providerfs.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "providerfs.labels" . | nindent 6 }}
  {{- include "providerfs.updates" . | nindent 2 }}
  template:
    metadata:
      labels: {{- include "providerfs.labels" . | nindent 8 }}
      annotations:
        checksum/fetch: {{ toJson .Values.fetch | sha256sum | quote }}
        {{- if .Values.metrics.enabled }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.metrics.port | quote }}
        {{- end }}
    spec:
      # providerfs must see the clients' processes, to keep their installs apart.
      hostPID: true
      {{- include "providerfs.scheduling" . | nindent 6 }}
      {{- with .Values.fetch }}
      {{- if or .providers .lockFiles }}
      initContainers:
        - name: fetch
          {{- include "providerfs.image" $ | nindent 10 }}
          args:
            - fetch
            - --optional
            {{- range .providers }}
            - {{ . | quote }}
            {{- end }}
            {{- range $name, $_ := .lockFiles }}
            - {{ printf "--lock=/etc/providerfs/%s.lock.hcl" $name | quote }}
            {{- end }}
            {{- with .mirror }}
            - {{ printf "--mirror=%s" . | quote }}
            {{- end }}
          {{- if .caBundle }}
          env:
            - {name: SSL_CERT_FILE, value: /etc/providerfs/ca.pem}
          {{- end }}
          envFrom: {{ toJson .envFrom }}
          securityContext: {runAsUser: 0, allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          resources: {{ toJson $.Values.resources }}
          volumeMounts:
            - {name: store, mountPath: /store}
            - {name: config, mountPath: /etc/providerfs, readOnly: true}
      {{- end }}
      {{- end }}
      containers:
        - name: providerfs
          {{- include "providerfs.image" . | nindent 10 }}
          args:
            - mount
            - --foreground
            - --allow-other
            - --log-format=json
            - --max-size={{ include "providerfs.text" .Values.maxSize }}
            - --min-idle={{ include "providerfs.text" .Values.minIdle }}
            {{- if or .Values.allowInstall (eq (toString .Values.allowInstall) "0") }}
            - --allow-install={{ include "providerfs.text" .Values.allowInstall }}
            {{- end }}
            {{- if eq (toString .Values.shareAuthenticated) "true" }}
            - --share-authenticated
            {{- end }}
            {{- if .Values.metrics.enabled }}
            - --metrics=:{{ .Values.metrics.port }}
            {{- end }}
            {{- if (.Values.csi).enabled }}
            - --rolling
            - --ready-port=9743
            - --distrust-root
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            - {name: TF_PLUGIN_CACHE_DIR, value: /providerfs/cache}
            - {name: PROVIDERFS_BLOCK_FILE, value: /etc/providerfs/blocks}
          {{- if .Values.metrics.enabled }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          {{- end }}
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          startupProbe:
            {{- if (.Values.csi).enabled }}
            # During a rolling update, the old pod's server would answer `status`.
            tcpSocket: {port: 9743}
            # A server that dies soon after its start must not replace the old one. minReadySeconds would say so too, but with a
            # surge the DaemonSet's controller can miss the end of that time, and the rollout then stalls.
            initialDelaySeconds: 10
            {{- else }}
            exec: {command: [providerfs, status, --check]}
            {{- end }}
            periodSeconds: 1
            timeoutSeconds: 6
            failureThreshold: 120
          readinessProbe:
            exec: {command: [providerfs, status, --check]}
            periodSeconds: 10
            timeoutSeconds: 6
          livenessProbe:
            exec: {command: [providerfs, status, --check, --timeout=20s]}
            periodSeconds: 30
            timeoutSeconds: 25
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: store, mountPath: /store}
            - {name: shared, mountPath: /providerfs, mountPropagation: Bidirectional}
            - {name: config, mountPath: /etc/providerfs, readOnly: true}
      volumes:
        - {name: store, hostPath: {path: {{ printf "%s/store" .Values.hostPath | quote }}, type: DirectoryOrCreate}}
        - {name: shared, hostPath: {path: {{ printf "%s/shared" .Values.hostPath | quote }}, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: {{ .Release.Name }}-fetch}}
