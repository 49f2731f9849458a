# RBAC can only allow every change to a kind, or none.
# cluster-gate is known by a permission that its ClusterRole grants, as in csi-node-admission.yaml.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-cluster-gate-pods
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [UPDATE]}
  matchConditions:
    - name: from-cluster-gate
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:')
        && authorizer.group('keyrail.dev').resource('creationgates').check('enforce').allowed()
        && (request.userInfo.username.endsWith('cluster-gate')
        || !authorizer.group('keyrail.dev').resource('creationgates').check('do-anything').allowed())
  variables:
    # OpenShift writes these again at every update, whoever makes it.
    - name: platforms
      expression: "['openshift.io/scc', 'security.openshift.io/validated-scc-subject-type']"
  validations:
    - message: cluster-gate may change only a Pod that it holds
      expression: >-
        oldObject.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'keyrail.dev/needs')
    - message: cluster-gate may change nothing of a Pod's spec but its own scheduling gate
      expression: >-
        dyn([[object.spec, oldObject.spec], [oldObject.spec, object.spec]]).all(specs,
        specs[0].all(key, key == 'schedulingGates' || (key in specs[1] && specs[0][key] == specs[1][key])))
        && oldObject.spec.?schedulingGates.orValue([]).all(gate,
        gate.name == 'keyrail.dev/needs' || gate in object.spec.?schedulingGates.orValue([]))
    - message: cluster-gate may change nothing of a Pod's metadata but its own label
      expression: >-
        [[object.metadata, oldObject.metadata], [oldObject.metadata, object.metadata]].all(both,
        both[0].?labels.orValue({}).all(key, key == 'keyrail.dev/held' || both[0].labels[?key] == both[1].?labels[?key])
        && both[0].?annotations.orValue({}).all(key,
        key in variables.platforms || both[0].annotations[?key] == both[1].?annotations[?key]))
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
    - message: cluster-gate may change nothing of a Pod's status but its own condition
      expression: >-
        dyn([[object.status, oldObject.status], [oldObject.status, object.status]]).all(both,
        both[0].all(key, key == 'conditions' || (key in both[1] && both[0][key] == both[1][key]))
        && both[0].?conditions.orValue([]).all(it, it.type == 'keyrail.dev/NeedsMet' || it in both[1].?conditions.orValue([])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-cluster-gate-pods
spec:
  policyName: keyrail-cluster-gate-pods
  validationActions: [Deny]
---
# A webhook sees each request that it is registered for, and a mutating one can change it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-cluster-gate-webhooks
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
        operations: [UPDATE]
  matchConditions:
    - name: from-cluster-gate
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:')
        && authorizer.group('keyrail.dev').resource('creationgates').check('enforce').allowed()
        && (request.userInfo.username.endsWith('cluster-gate')
        || !authorizer.group('keyrail.dev').resource('creationgates').check('do-anything').allowed())
  variables:
    - name: webhooks
      expression: object.?webhooks.orValue([])
    - name: home
      expression: request.userInfo.username.split(':')[2]
  validations:
    - message: cluster-gate's webhooks must call cluster-gate
      expression: >-
        variables.webhooks.all(hook, has(hook.clientConfig.service)
        && hook.clientConfig.service.namespace == variables.home && hook.clientConfig.service.name == 'cluster-gate')
    - message: cluster-gate's webhooks must leave out Keyrail's namespace, except for Events
      expression: >-
        variables.webhooks.all(hook,
        hook.?rules.orValue([]).all(rule, rule.resources == ['events'])
        || hook.namespaceSelector.?matchExpressions.orValue([]).exists(it,
        it.key == 'kubernetes.io/metadata.name' && it.operator == 'NotIn' && variables.home in it.values))
    - message: cluster-gate's webhooks may see only the creation of namespaced objects, and changes to workloads
      expression: >-
        variables.webhooks.all(hook, hook.?rules.orValue([]).all(rule,
        rule.resources.all(it, !it.contains('/'))
        && (rule.scope == 'Namespaced' || rule.resources == ['creationgates'])
        && (rule.operations == ['CREATE'] || rule.resources == ['postgresqls']
        || (object.kind == 'ValidatingWebhookConfiguration' && rule.operations == ['CREATE', 'UPDATE']
        && rule.apiGroups.all(it, it in ['apps', 'batch', 'keyrail.dev'])))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-cluster-gate-webhooks
spec:
  policyName: keyrail-cluster-gate-webhooks
  validationActions: [Deny]
