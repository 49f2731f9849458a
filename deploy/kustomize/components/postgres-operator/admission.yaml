# Like base/cluster-gate-admission.yaml, for the patch that holds or prompts a cluster.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-cluster-gate-postgresqls
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [acid.zalan.do], apiVersions: ["*"], resources: [postgresqls], operations: [UPDATE]}
  matchConditions:
    - name: from-cluster-gate
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:')
        && authorizer.group('keyrail.dev').resource('creationgates').check('enforce').allowed()
        && (request.userInfo.username.endsWith('cluster-gate')
        || !authorizer.group('keyrail.dev').resource('creationgates').check('do-anything').allowed())
  validations:
    - message: cluster-gate may change nothing of a postgresql's spec but its clone
      expression: >-
        dyn([[object.spec, oldObject.spec], [oldObject.spec, object.spec]]).all(specs,
        specs[0].all(key, key == 'clone' || (key in specs[1] && specs[0][key] == specs[1][key])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-cluster-gate-postgresqls
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  policyName: keyrail-cluster-gate-postgresqls
  validationActions: [Deny]
