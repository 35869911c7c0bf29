{{- if .Values.oidc.issuer }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-policy
  labels: {{- include "box.selector" (list . "box") | nindent 4 }}
data:
  policy.yaml: {{ required "oidc.policy is required with oidc.issuer" .Values.oidc.policy | quote }}
{{- end }}
