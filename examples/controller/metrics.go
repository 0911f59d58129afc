package main

import (
	"net/http"
	"strings"

	"github.com/go-logr/logr"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

// askTheCluster admits a request whose bearer token the cluster allows to get its path.
//
// In a module of your own, use controller-runtime's filters.WithAuthenticationAndAuthorization. Here that
// would add the API server's libraries to the requirements of everyone who imports kubeshard.
func askTheCluster(config *rest.Config, httpClient *http.Client) (metricsserver.Filter, error) {
	client, err := kubernetes.NewForConfigAndClient(config, httpClient)
	return func(logger logr.Logger, next http.Handler) (http.Handler, error) {
		return http.HandlerFunc(func(response http.ResponseWriter, request *http.Request) {
			status, err := review(client, request)
			if err != nil {
				logger.Error(err, "Cannot tell whether a scrape is allowed")
			}
			if status != http.StatusOK {
				http.Error(response, http.StatusText(status), status)
				return
			}
			next.ServeHTTP(response, request)
		}), nil
	}, err
}

func review(client kubernetes.Interface, request *http.Request) (status int, err error) {
	token, isBearer := strings.CutPrefix(request.Header.Get("Authorization"), "Bearer ")
	if !isBearer {
		return http.StatusUnauthorized, nil
	}
	who, err := client.AuthenticationV1().TokenReviews().Create(request.Context(),
		&authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}, metav1.CreateOptions{})
	if err != nil {
		return http.StatusInternalServerError, err
	}
	if !who.Status.Authenticated {
		return http.StatusUnauthorized, nil
	}
	access, err := client.AuthorizationV1().SubjectAccessReviews().Create(request.Context(),
		&authorizationv1.SubjectAccessReview{
			Spec: authorizationv1.SubjectAccessReviewSpec{
				User: who.Status.User.Username, UID: who.Status.User.UID, Groups: who.Status.User.Groups,
				NonResourceAttributes: &authorizationv1.NonResourceAttributes{Verb: "get", Path: request.URL.Path},
			},
		}, metav1.CreateOptions{})
	if err != nil {
		return http.StatusInternalServerError, err
	}
	if !access.Status.Allowed {
		return http.StatusForbidden, nil
	}
	return http.StatusOK, nil
}
