images:
  - {kind: Alias, path: metadata/name}
nameReference:
  - kind: Alias
    fieldSpecs: [{kind: StatefulSet, path: spec/template/spec/containers/image}]
  - kind: Default
    fieldSpecs: [{kind: StatefulSet, path: spec/template/spec/containers/image}]
