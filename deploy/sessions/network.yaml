# No pod here may send or receive anything. A sandbox's stream goes through the API server and the kubelet.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: plugbox-deny-all
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
# The witness takes every connection, so that only a sandbox's own policy can be what stops one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: plugbox-witness
spec:
  podSelector:
    matchLabels:
      plugbox/role: witness
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8080
