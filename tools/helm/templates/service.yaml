{{- $front := list . (include "box.front" .) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "box.selector" $front | nindent 4 }}
spec:
  selector: {{- include "box.selector" $front | nindent 4 }}
  ports:
    - {name: http, port: 8081, targetPort: http}
