# RBAC can only allow the issuer every token of its ServiceAccount, or none.
# It is known by a permission that its ClusterRole grants, as in csi-node-admission.yaml.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-issuer-tokens
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [serviceaccounts/token], operations: [CREATE]}
  matchConditions:
    - name: from-issuer
      expression: >-
        request.userInfo.username == 'system:serviceaccount:' + request.namespace + ':' + request.name
        && authorizer.group('keyrail.dev').resource('vaults').check('log-in').allowed()
        && (request.name.endsWith('issuer')
        || !authorizer.group('keyrail.dev').resource('vaults').check('do-anything').allowed())
  validations:
    - message: the issuer may ask only for a token of ten minutes, for one Vault
      expression: >-
        object.spec.?audiences.orValue([]).size() == 1
        && object.spec.audiences[0].startsWith('vault.keyrail.dev/')
        && object.spec.?expirationSeconds.orValue(3600) <= 600
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-issuer-tokens
spec:
  policyName: keyrail-issuer-tokens
  validationActions: [Deny]
