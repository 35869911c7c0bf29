{{- if .Values.router.enabled }}
{{- $router := list . "router" }}
{{- $config := .Files.Get "files/haproxy.cfg" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "box.selector" $router | nindent 4 }}
data:
  haproxy.cfg: | {{- $config | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-replicas
  labels: {{- include "box.selector" (list . "box") | nindent 4 }}
spec:
  clusterIP: None
  # The router checks readiness itself, and sooner than DNS would tell it.
  publishNotReadyAddresses: true
  selector: {{- include "box.selector" (list . "box") | nindent 4 }}
  ports:
    - {name: http, port: 8081, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "box.selector" $router | nindent 4 }}
spec:
  replicas: {{ .Values.router.replicas }}
  {{- include "box.rollout" $router | nindent 2 }}
  template:
    metadata:
      labels: {{- include "box.selector" $router | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config }}
    spec:
      {{- include "box.pod" $router | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: haproxy
          image: {{ .Values.router.image | quote }}
          env:
            - name: BOX_REPLICAS_DNS
              value: {{ .Release.Name }}-replicas.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
          ports:
            - {name: http, containerPort: 8081}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          livenessProbe:
            tcpSocket: {port: http}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          {{- include "box.leave" . | nindent 10 }}
          resources: {{ toJson .Values.router.resources }}
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ .Release.Name }}-router}
{{- end }}
