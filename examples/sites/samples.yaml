apiVersion: v1
kind: Secret
metadata: {name: company, namespace: site-system}
stringData: {pem: a certificate}
---
apiVersion: sites.example.kubeshard.io/v1
kind: Authority
metadata: {name: company}
spec: {namespace: site-system, secret: company}
---
apiVersion: v1
kind: Namespace
metadata: {name: team-a}
---
apiVersion: v1
kind: Secret
metadata: {name: shop, namespace: team-a}
stringData: {pem: the key of the shop}
---
apiVersion: sites.example.kubeshard.io/v1
kind: Site
metadata: {name: shop, namespace: team-a}
spec: {keySecret: shop, authority: company}
---
apiVersion: v1
kind: Namespace
metadata: {name: team-b}
---
apiVersion: v1
kind: Secret
metadata: {name: blog, namespace: team-b}
stringData: {pem: the key of the blog}
---
apiVersion: sites.example.kubeshard.io/v1
kind: Site
metadata: {name: blog, namespace: team-b}
spec: {keySecret: blog, authority: company}
