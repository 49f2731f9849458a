# RBAC can only allow every change to a kind, or none.
# trust-distributor is known as a csi-node is in csi-node-admission.yaml: by a permission that its ClusterRole grants.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-trust-distributor-config-maps
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: from-trust-distributor
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:')
        && authorizer.group('keyrail.dev').resource('clustertruststores').check('distribute').allowed()
        && (request.userInfo.username.endsWith('trust-distributor')
        || !authorizer.group('keyrail.dev').resource('clustertruststores').check('do-anything').allowed())
  validations:
    - message: trust-distributor may only change the ConfigMaps of ClusterTrustStores
      expression: >-
        oldObject == null
        || 'keyrail.dev/cluster-trust-store' in oldObject.metadata.?labels.orValue({})
        || oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'ClusterTrustStore')
    - message: trust-distributor may only write trust, under its label
      expression: >-
        object == null
        || ('keyrail.dev/cluster-trust-store' in object.metadata.?labels.orValue({})
        && object.?data.orValue({}).all(key, key.matches('[.](crt|pem)$'))
        && object.?binaryData.orValue({}).all(key, key.matches('([.]p12|[.]pfx|cacerts)$')))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-trust-distributor-config-maps
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  policyName: keyrail-trust-distributor-config-maps
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keyrail-trust-distributor-ca-bundles
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
        operations: [UPDATE]
      - {apiGroups: [apiregistration.k8s.io], apiVersions: [v1], resources: [apiservices], operations: [UPDATE]}
      - {apiGroups: [apiextensions.k8s.io], apiVersions: [v1], resources: [customresourcedefinitions], operations: [UPDATE]}
  matchConditions:
    - name: from-trust-distributor
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:')
        && authorizer.group('keyrail.dev').resource('clustertruststores').check('distribute').allowed()
        && (request.userInfo.username.endsWith('trust-distributor')
        || !authorizer.group('keyrail.dev').resource('clustertruststores').check('do-anything').allowed())
  variables:
    - {name: old, expression: dyn(oldObject)}
    - {name: new, expression: dyn(object)}
    # Each map on the way to a caBundle, before and after, with the keys that may differ in it.
    # All other keys are compared, so a field of a later Kubernetes is covered too.
    - name: maps
      expression: >-
        dyn(request.resource.group == 'apiregistration.k8s.io'
        ? dyn([[variables.old.spec, variables.new.spec, dyn(['caBundle'])]])
        : request.resource.group == 'apiextensions.k8s.io'
        ? dyn([[variables.old.spec, variables.new.spec, dyn(['conversion'])],
        [variables.old.spec.conversion, variables.new.spec.conversion, dyn(['webhook'])],
        [variables.old.spec.conversion.webhook, variables.new.spec.conversion.webhook, dyn(['clientConfig'])],
        [variables.old.spec.conversion.webhook.clientConfig, variables.new.spec.conversion.webhook.clientConfig, dyn(['caBundle'])]])
        : dyn(variables.old.webhooks.map(old, [old, variables.new.webhooks.filter(new, new.name == old.name)[0], dyn(['clientConfig'])])
        + variables.old.webhooks.map(old, [old.clientConfig, variables.new.webhooks.filter(new, new.name == old.name)[0].clientConfig, dyn(['caBundle'])])))
        + [[variables.old.metadata, variables.new.metadata, dyn(['generation', 'managedFields'])]]
  validations:
    - message: trust-distributor may only change objects that have the annotation keyrail.dev/inject-ca-from-class
      expression: "'keyrail.dev/inject-ca-from-class' in oldObject.metadata.?annotations.orValue({})"
    - message: trust-distributor may only change a caBundle
      expression: >-
        variables.old.?webhooks.orValue([]).map(it, it.name) == variables.new.?webhooks.orValue([]).map(it, it.name)
        && variables.maps.all(it,
        it[0].all(key, key in it[2] || (key in it[1] && it[0][key] == it[1][key]))
        && it[1].all(key, key in it[2] || key in it[0]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keyrail-trust-distributor-ca-bundles
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  policyName: keyrail-trust-distributor-ca-bundles
  validationActions: [Deny]
