apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: bundles.example.kubeshard.io
spec:
  group: example.kubeshard.io
  scope: Namespaced
  names: {kind: Bundle, plural: bundles, singular: bundle}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    additionalPrinterColumns:
    - {name: Copies, type: integer, jsonPath: .spec.copies}
    - {name: Generation, type: integer, jsonPath: .metadata.generation}
    - {name: Observed, type: integer, jsonPath: .status.observedGeneration}
    schema:
      openAPIV3Schema:
        type: object
        required: [spec]
        properties:
          spec:
            type: object
            properties:
              copies: {type: integer, minimum: 0, maximum: 100, default: 1}
              message: {type: string}
          status:
            type: object
            properties:
              observedGeneration: {type: integer, format: int64}
