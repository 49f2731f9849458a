# RBAC can only allow every change to a Pod, or none.
# The restarter is known by a permission that its ClusterRole grants, as in csi-node-admission.yaml.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-restarter-pods
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
    - name: from-restarter
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:')
        && authorizer.group('keyrail.dev').resource('pods').check('release').allowed()
        && (request.userInfo.username.endsWith('restarter')
        || !authorizer.group('keyrail.dev').resource('pods').check('do-anything').allowed())
  variables:
    # OpenShift writes the last two again at every update, whoever makes it.
    - name: annotations
      expression: "['keyrail.dev/released-at', 'openshift.io/scc', 'security.openshift.io/validated-scc-subject-type']"
    - name: owners
      expression: oldObject.metadata.?ownerReferences.orValue([])
    - name: hash
      expression: object.metadata.?labels[?'pod-template-hash'].orValue('')
  validations:
    - message: the restarter may only take a Pod that has a restart time from its ReplicaSet, or give it back
      expression: >-
        variables.hash != ''
        ? oldObject.metadata.?labels[?'keyrail.dev/released-from'].hasValue()
        && variables.owners.all(it, !it.?controller.orValue(false))
        && variables.owners.exists(it, it.kind == 'ReplicaSet' && it.name.endsWith('-' + variables.hash))
        : variables.owners.exists(it, it.kind == 'ReplicaSet' && it.?controller.orValue(false))
        && oldObject.metadata.?annotations.orValue({}).exists(key, key.startsWith('restarter.stackable.tech/expires-at.'))
    - message: the restarter may change nothing of a Pod but the marks of that
      expression: >-
        object.spec == oldObject.spec
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && [[object.metadata, oldObject.metadata], [oldObject.metadata, object.metadata]].all(both,
        both[0].?labels.orValue({}).all(key,
        key in ['pod-template-hash', 'keyrail.dev/released-from'] || both[0].labels[?key] == both[1].?labels[?key])
        && both[0].?annotations.orValue({}).all(key,
        key in variables.annotations || both[0].annotations[?key] == both[1].?annotations[?key]))
    - message: the restarter may change nothing of a Pod's owners but that none is its controller
      expression: >-
        object.metadata.?ownerReferences.orValue([]).map(it, [it.apiVersion, it.kind, it.name, it.uid])
        == variables.owners.map(it, [it.apiVersion, it.kind, it.name, it.uid])
        && object.metadata.?ownerReferences.orValue([]).all(it, !it.?controller.orValue(false))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-restarter-pods
spec:
  policyName: keyrail-restarter-pods
  validationActions: [Deny]
