---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.22.0
  name: authorities.sites.example.kubeshard.io
spec:
  group: sites.example.kubeshard.io
  names:
    kind: Authority
    listKind: AuthorityList
    plural: authorities
    singular: authority
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.fingerprint
      name: Fingerprint
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: Authority is a certificate authority that Sites of any namespace
          may use.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          spec:
            description: AuthoritySpec names the Secret with the certificate.
            properties:
              namespace:
                type: string
              secret:
                type: string
            required:
            - namespace
            - secret
            type: object
          status:
            description: Status is what has been done.
            properties:
              fingerprint:
                description: Fingerprint is a digest of the Secrets that are in use.
                  It is empty if one is missing.
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    controller-gen.kubebuilder.io/version: v0.22.0
  name: sites.sites.example.kubeshard.io
spec:
  group: sites.example.kubeshard.io
  names:
    kind: Site
    listKind: SiteList
    plural: sites
    singular: site
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.fingerprint
      name: Fingerprint
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: Site is a tenant's web site, which is served with a key of its
          own and an Authority's certificate.
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          spec:
            description: SiteSpec is what is wanted.
            properties:
              authority:
                type: string
              keySecret:
                description: KeySecret names a Secret in the Site's namespace.
                type: string
            required:
            - authority
            - keySecret
            type: object
          status:
            description: Status is what has been done.
            properties:
              fingerprint:
                description: Fingerprint is a digest of the Secrets that are in use.
                  It is empty if one is missing.
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
