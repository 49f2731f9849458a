# RBAC can only allow every change to a workload, and so any Pod, or none.
# cluster-gate is known by a permission that its ClusterRole grants, as in csi-node-admission.yaml.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-roll-on-change
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets, daemonsets], operations: [UPDATE]}
  matchConditions:
    - name: from-cluster-gate
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:')
        && authorizer.group('keyrail.dev').resource('creationgates').check('enforce').allowed()
        && (request.userInfo.username.endsWith('cluster-gate')
        || !authorizer.group('keyrail.dev').resource('creationgates').check('do-anything').allowed())
  variables:
    - name: both
      expression: dyn([[object, oldObject], [oldObject, object]])
  validations:
    - message: cluster-gate may change only a workload that has one of Reloader's annotations
      expression: >-
        dyn([oldObject.metadata, oldObject.spec.template.metadata]).exists(it,
        it.?annotations.orValue({}).exists(key, key.contains('reloader.stakater.com/')))
    - message: cluster-gate may change nothing of a workload's spec but its own annotation on the template
      expression: >-
        variables.both.all(it, it[0].spec.all(key, key == 'template' || (key in it[1].spec && it[0].spec[key] == it[1].spec[key])))
        && object.spec.template.spec == oldObject.spec.template.spec
        && variables.both.all(it, it[0].spec.template.metadata.all(key, key == 'annotations'
        || (key in it[1].spec.template.metadata && it[0].spec.template.metadata[key] == it[1].spec.template.metadata[key]))
        && it[0].spec.template.metadata.?annotations.orValue({}).all(key, key == 'keyrail.dev/rolled-at'
        || it[0].spec.template.metadata.annotations[?key] == it[1].spec.template.metadata.?annotations[?key]))
    # The API server counts a DaemonSet's templates in the second annotation.
    - message: cluster-gate may change nothing of a workload's metadata but its own annotation
      expression: >-
        variables.both.all(it, it[0].metadata.?annotations.orValue({}).all(key,
        key in ['keyrail.dev/inputs', 'deprecated.daemonset.template.generation']
        || it[0].metadata.annotations[?key] == it[1].metadata.?annotations[?key]))
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-roll-on-change
spec:
  policyName: keyrail-roll-on-change
  validationActions: [Deny]
