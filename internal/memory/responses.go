package memory

import (
	"context"
	"errors"
	"io"
	"net/http"
)

// Reading and decoding a response takes about four times its size, and several lists may run at once. So one response
// may have roomPart of the memory that is left, and minResponse in any case.
const roomPart, minResponse = 1.0 / 10, 2 << 20

type responseLimitKey struct{}

// LimitResponse returns a context in which a Transport fails a response that the process may have no room for.
func LimitResponse(ctx context.Context) context.Context {
	bytes := float64(limit.Load())
	if bytes == 0 {
		return ctx
	}
	return context.WithValue(ctx, responseLimitKey{}, max(minResponse, int64((1-Read().Live)*bytes*roomPart)))
}

// ErrTooLarge is the error of such a response. client-go logs it.
var ErrTooLarge = errors.New("the response is too large for the memory that is left; asking for a smaller page")

// Transport applies LimitResponse.
func Transport(next http.RoundTripper) http.RoundTripper { return transport{next} }

type transport struct{ next http.RoundTripper }

// WrappedRoundTripper lets client-go find the TLS settings and the connections below.
func (t transport) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t transport) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := t.next.RoundTrip(request)
	if bytes, isLimited := request.Context().Value(responseLimitKey{}).(int64); isLimited && err == nil {
		response.Body = &limitedBody{response.Body, bytes}
	}
	return response, err
}

type limitedBody struct {
	io.ReadCloser
	left int64
}

func (b *limitedBody) Read(data []byte) (int, error) {
	if b.left <= 0 {
		return 0, ErrTooLarge
	}
	n, err := b.ReadCloser.Read(data)
	b.left -= int64(n)
	return n, err
}
