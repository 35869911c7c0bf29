{{- range $component := list "box" (include "box.front" .) | uniq }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{- include "box.selector" (list $ $component) | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "box.selector" (list $ $component) | nindent 6 }}
{{- end }}
